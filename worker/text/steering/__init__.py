"""What a reply may say next: thinking limits and grammars, as token masks."""
