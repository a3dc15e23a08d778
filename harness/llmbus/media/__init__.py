"""Images and PDF pages: from bytes to pixels, text and a digest. Nothing here imports torch."""
