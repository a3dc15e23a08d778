"""llama.cpp's converter, which is told that the tokenizer is SmolLM2's. Run it in its own folder.

It knows a tokenizer by the ids of a sample text, and transformers gives some families their own
way of splitting that text, whatever the files say.
"""

import sys

sys.path.insert(0, "")

import convert_hf_to_gguf
from conversion.base import TextModel

TextModel.get_vocab_base_pre = lambda *_: "smollm"
convert_hf_to_gguf.main()
