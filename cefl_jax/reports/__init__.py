"""HTML reports, each a single file that loads no external resource, and text tables."""
