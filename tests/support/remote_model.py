"""A recurrent model that transformers does not know, written as remote code usually is:
a tuple for a cache, and a forward that takes no spare keywords.
"""

import torch
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class EchoConfig(PretrainedConfig):
    model_type = "llmbus-echo"

    def __init__(self, broken_cache=False, **options):
        self.vocab_size, self.hidden_size, self.num_hidden_layers = 259, 32, 1
        self.broken_cache = broken_cache
        super().__init__(**options)


class EchoModel(PreTrainedModel, GenerationMixin):
    config_class = EchoConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def _init_weights(self, module):
        pass

    def get_input_embeddings(self):
        return self.embed_tokens

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **_):
        return {"input_ids": input_ids}

    def forward(
        self,
        input_ids,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        use_cache=None,
        return_dict=None,
    ):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        state = past_key_values[0] if past_key_values and not self.config.broken_cache else 0
        states = []
        for row in (self.embed_tokens(input_ids) + position_ids[..., None].sin()).unbind(1):
            states.append(state := torch.tanh(row + 0.9 * state))
        logits = self.lm_head(torch.stack(states, 1))
        return CausalLMOutputWithPast(
            logits=logits, past_key_values=(state,) if use_cache else None
        )
