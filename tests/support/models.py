"""Tiny real diffusers models with random weights. Each function returns the model and the inputs of one forward."""

import inspect

import diffusers
import torch

BATCH, TEXT = 2, 7


def _build(name, dtype, device, config, **inputs):
    torch.manual_seed(0)
    model = torch.nn.Module.to(getattr(diffusers, name)(**config), device, dtype).eval()

    def place(value):
        if not torch.is_tensor(value):
            return value
        return value.to(device, dtype if value.is_floating_point() else None)

    return model, {key: place(value) for key, value in inputs.items()} | {"return_dict": False}


def _noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def _padding():
    """Two prompts, of 3 and 5 tokens."""
    return (torch.arange(TEXT) < torch.tensor([[3], [5]])).long()


def _steps():
    return torch.tensor([0.5, 0.5])


def forward(model, inputs):
    with torch.no_grad():
        return model(**inputs)[0]


def tiny_flux(dtype=torch.bfloat16, head_dim=64, device="cpu"):
    """Two attention layers."""
    config = {
        "patch_size": 1,
        "in_channels": 4,
        "num_layers": 1,
        "num_single_layers": 1,
        "attention_head_dim": head_dim,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "pooled_projection_dim": 32,
        "axes_dims_rope": (head_dim // 4, head_dim // 4, head_dim // 2),
    }
    return _build(
        "FluxTransformer2DModel",
        dtype,
        device,
        config,
        hidden_states=_noise(BATCH, 16, 4),
        encoder_hidden_states=_noise(BATCH, TEXT, 32),
        pooled_projections=_noise(BATCH, 32),
        timestep=_steps(),
        img_ids=_noise(16, 3),
        txt_ids=torch.zeros(TEXT, 3),
    )


def tiny_wan(dtype=torch.bfloat16, device="cpu"):
    """Two attention layers. Wan pads a prompt with zeros and has no mask."""
    config = {
        "patch_size": (1, 2, 2),
        "num_attention_heads": 2,
        "attention_head_dim": 64,
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 32,
        "freq_dim": 32,
        "ffn_dim": 32,
        "num_layers": 1,
        "rope_max_seq_len": 32,
    }
    return _build(
        "WanTransformer3DModel",
        dtype,
        device,
        config,
        hidden_states=_noise(BATCH, 4, 2, 4, 4),
        encoder_hidden_states=_noise(BATCH, TEXT, 32) * _padding()[..., None],
        timestep=_steps(),
    )


def tiny_qwen(dtype=torch.bfloat16, device="cpu"):
    """Three attention layers. Image tokens follow the padded text, so the mask has a gap."""
    config = {
        "patch_size": 2,
        "in_channels": 16,
        "out_channels": 4,
        "num_layers": 3,
        "attention_head_dim": 64,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "axes_dims_rope": (16, 24, 24),
    }
    takes = inspect.signature(diffusers.QwenImageTransformer2DModel.forward).parameters
    lengths = {"txt_seq_lens": [TEXT] * BATCH} if "txt_seq_lens" in takes else {}
    model, inputs = _build(
        "QwenImageTransformer2DModel",
        dtype,
        device,
        config,
        hidden_states=_noise(BATCH, 4, 16),
        encoder_hidden_states=_noise(BATCH, TEXT, 32),
        encoder_hidden_states_mask=_padding(),
        timestep=_steps(),
        img_shapes=[(1, 2, 2)] * BATCH,
        **lengths,
    )
    for block in model.transformer_blocks:  # with random weights the text hardly counts, and so neither does its mask
        block.attn.add_v_proj.weight.data *= 8
    return model, inputs


def tiny_hunyuan_video(dtype=torch.bfloat16, device="cpu"):
    config = {
        "in_channels": 4,
        "out_channels": 4,
        "num_attention_heads": 2,
        "attention_head_dim": 64,
        "num_layers": 1,
        "num_single_layers": 1,
        "num_refiner_layers": 1,
        "patch_size": 1,
        "patch_size_t": 1,
        "guidance_embeds": True,
        "text_embed_dim": 32,
        "pooled_projection_dim": 8,
        "rope_axes_dim": (16, 24, 24),
    }
    return _build(
        "HunyuanVideoTransformer3DModel",
        dtype,
        device,
        config,
        hidden_states=_noise(BATCH, 4, 1, 2, 2),
        encoder_hidden_states=_noise(BATCH, TEXT, 32),
        encoder_attention_mask=_padding(),
        pooled_projections=_noise(BATCH, 8),
        timestep=_steps(),
        guidance=_steps(),
    )


def tiny_cosmos(dtype=torch.bfloat16, device="cpu"):
    """Its processors call the dispatcher without naming a backend, where they call it at all."""
    config = {
        "in_channels": 4,
        "out_channels": 4,
        "num_attention_heads": 2,
        "attention_head_dim": 64,
        "num_layers": 1,
        "mlp_ratio": 1,
        "text_embed_dim": 32,
        "adaln_lora_dim": 4,
        "max_size": (4, 16, 16),
        "patch_size": (1, 2, 2),
        "concat_padding_mask": False,
        "extra_pos_embed_type": None,
    }
    return _build(
        "CosmosTransformer3DModel",
        dtype,
        device,
        config,
        hidden_states=_noise(BATCH, 4, 1, 4, 4),
        encoder_hidden_states=_noise(BATCH, TEXT, 32),
        attention_mask=_padding().bool(),
        timestep=_steps(),
    )


def tiny_unet(dtype=torch.bfloat16, device="cpu"):
    config = {
        "sample_size": 4,
        "block_out_channels": (32, 64),
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 32,
        "attention_head_dim": 1,
    }
    return _build(
        "UNet2DConditionModel",
        dtype,
        device,
        config,
        sample=_noise(BATCH, 4, 4, 4),
        encoder_hidden_states=_noise(BATCH, TEXT, 32),
        timestep=_steps(),
    )


def tiny_sd3(dtype=torch.bfloat16, device="cpu"):
    config = {
        "sample_size": 4,
        "patch_size": 1,
        "in_channels": 4,
        "out_channels": 4,
        "num_layers": 2,
        "attention_head_dim": 64,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "caption_projection_dim": 128,
        "pooled_projection_dim": 32,
        "pos_embed_max_size": 8,
    }
    return _build(
        "SD3Transformer2DModel",
        dtype,
        device,
        config,
        hidden_states=_noise(BATCH, 4, 4, 4),
        encoder_hidden_states=_noise(BATCH, TEXT, 32),
        pooled_projections=_noise(BATCH, 32),
        timestep=_steps(),
    )
