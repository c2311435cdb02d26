"""Record what sentence-transformers gives for the tests' tiny checkpoints, so that the tests need no PyTorch.

Run it with the Python of `retrieval_reference.py`, after a change to `tests/support/retrieval_families.py`.
"""

# pyright: reportMissingImports=false

import json
import sys
import tempfile
from pathlib import Path

from sentence_transformers import CrossEncoder, SentenceTransformer

TESTS = Path(__file__).parent.parent / "tests"


def main() -> None:
    sys.path.insert(0, str(TESTS))
    from support.retrieval_families import EMBEDDERS, QUERY, RERANKERS, TEXTS

    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, build in (EMBEDDERS | RERANKERS).items():
            folder = str(build(Path(scratch) / name))
            if name in EMBEDDERS:
                outputs = SentenceTransformer(folder).encode(TEXTS, batch_size=1)[:, :8]
            else:
                outputs = CrossEncoder(folder).predict([(QUERY, text) for text in TEXTS], batch_size=1)
            lines.append(f'  "{name}": {json.dumps(outputs.astype(float).round(6).tolist())}')
    (TESTS / "worker/services/retrieval/reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
