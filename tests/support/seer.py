"""A scripted model that takes images, and answers with the size of each that it was shown.

`python -m tests.support.seer FLAGS` is a worker process on it.
"""

import re
import sys

from llmbus.cli.serve import main
from llmbus.media.pictures import ImageLayout
from tests.support.actors import acting, tokenizer_for

IMAGE_TOKENS = 4
TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}\
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
<|im_end|>{% endfor %}{% if tools %}{{ tools | tojson }}{% endif %}\
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class SizeInWords:
    placeholder = token = digest = "<image>"

    def layout(self, width, height):
        return ImageLayout(f"[{width}x{height}]{self.token * IMAGE_TOKENS}", IMAGE_TOKENS, (2, 2))


def sizes_in(prompt):
    return " ".join(re.findall(r"\[(\d+x\d+)\]", prompt)) or "none"


def seeing(script=sizes_in):
    return acting(script, tokenizer_for(TEMPLATE, ["<image>"]), stride=16, vision=SizeInWords())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], load=seeing()))
