"""Between text and tokens: templates, fitting the context, decoding, stop words, tool calls."""
