"""A chat model that needs no network: a Llama with random weights, whose tokens are bytes."""

from pathlib import Path

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def save_model(folder: Path, sizes: dict[str, int], dtype: str = "float32") -> None:
    import tokenizers
    import torch
    import transformers

    letters = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({a: n for n, a in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=letters[0], chat_template=_TEMPLATE
    ).save_pretrained(folder)
    heads = max(sizes["hidden_size"] // 64, 4)
    config = transformers.LlamaConfig(
        **sizes,
        vocab_size=len(letters),
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=2048,
        # Large enough that a token depends on those before it.
        initializer_range=sizes["hidden_size"] ** -0.5,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
