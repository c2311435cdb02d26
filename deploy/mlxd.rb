# Head-only. Copy this file into a tap, and name the repository to build from:
#
#   brew tap-new "$USER/local"
#   cp deploy/mlxd.rb "$(brew --repository "$USER/local")/Formula/"
#   HOMEBREW_MLXD_REPOSITORY="file://$PWD" brew install --HEAD "$USER/local/mlxd"
class Mlxd < Formula
  desc "Model server for Apple silicon, built on MLX"
  license "MIT"
  head ENV.fetch("HOMEBREW_MLXD_REPOSITORY", "file://#{Dir.home}/mlxd"), using: :git, branch: "main"

  depends_on arch: :arm64
  depends_on macos: :sonoma
  depends_on "python@3.13"

  # The wheels' libraries find each other by @rpath, and have no room for longer names.
  preserve_rpath

  def install
    system Formula["python@3.13"].opt_bin/"python3.13", "-m", "venv", libexec
    # MLX is published as wheels only, so Homebrew's build-from-source helpers cannot install it.
    system libexec/"bin/python", "-m", "pip", "install", "--prefer-binary", buildpath
    bin.install_symlink libexec/"bin/mlxd"
  end

  def caveats
    <<~TEXT
      To keep the server running in the background:
        mlxd service install
    TEXT
  end

  test do
    assert_match "mlxd", shell_output("#{bin}/mlxd --version")
    assert_match "local.mlxd", shell_output("#{bin}/mlxd service print")
  end
end
