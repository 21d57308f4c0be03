"""Random LLaVA and InstructBLIP models, saved with their real processors."""

import torch
import transformers as tf

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIDE = 32


def _llava(tokenizer, text_config):
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": SIDE}, crop_size={"height": SIDE, "width": SIDE})
    processor = tf.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1)
    vision = tf.CLIPVisionConfig(image_size=SIDE, patch_size=8, initializer_range=0.15, **SIZES)
    config = tf.LlavaConfig(vision_config=vision, text_config=text_config, image_token_index=len(tokenizer) - 1)
    return processor, tf.LlavaForConditionalGeneration(config), "llava-1.5"


def _instructblip(tokenizer, text_config):
    images = tf.BlipImageProcessorPil(size={"height": SIDE, "width": SIDE})
    processor = tf.InstructBlipProcessor(images, tokenizer, tokenizer, num_query_tokens=4)
    common = SIZES | {"initializer_range": 0.15}
    config = tf.InstructBlipConfig(
        vision_config=common | {"image_size": SIDE, "patch_size": 8},
        qformer_config=common | {"vocab_size": len(tokenizer), "max_position_embeddings": 100},
        text_config=text_config.to_dict(),
        num_query_tokens=4,
        image_token_index=len(tokenizer) - 1,
        initializer_range=0.15,
    )
    return processor, tf.InstructBlipForConditionalGeneration(config), "plain"


BUILDERS = {"llava": _llava, "instructblip": _instructblip}


def build(name, tokenizer_folder, folder):
    """Save a tiny vision model, and return its `model` block."""
    tokenizer = tf.AutoTokenizer.from_pretrained(tokenizer_folder, pad_token="<unk>")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    torch.manual_seed(0)
    text_config = tf.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=160, initializer_range=0.3, **SIZES)
    processor, model, template = BUILDERS[name](tokenizer, text_config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return {"model_name_or_path": str(folder), "chat_template": template}
