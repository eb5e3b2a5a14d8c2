"""Overfits a one-layer DFlash drafter on a few of SmolLM2's own answers. It is of no use on any other text."""

import torch
import torch.nn.functional as F

from tests.checkpoints import SMOL
from tests.oracle import reference_model
from tests.runtime.drafters.oracles import build
from tests.runtime.drafters.tiny import save

BLOCK, MASK, TAPS, ANCHORS = 8, 16, [1, 8, 14, 20, 27], 24
CONFIG = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "rope_theta": 100000,
    "num_target_layers": 30,
    "block_size": BLOCK,
    "dflash_config": {"mask_token_id": MASK, "target_layer_ids": TAPS},
}


def overfit(folder, prompts, answers, steps=400):
    """The drafter that is trained is Z Lab's own class, so the engine has no hand in it."""
    torch.manual_seed(0)
    target, drafter = reference_model(SMOL), build(CONFIG)
    table, texts = target.get_input_embeddings().weight.detach(), []
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            states = target(torch.tensor([prompt + answer]), output_hidden_states=True).hidden_states
        texts.append((len(prompt), torch.tensor(prompt + answer), torch.cat([states[tap + 1] for tap in TAPS], -1)))
    optimiser = torch.optim.AdamW(drafter.parameters(), 2e-3, betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 20, 1.05 - step / steps))
    # The softmax is over the answers' tokens and those that have been mistaken for them, which is many times quicker.
    rivals = torch.tensor([token for answer in answers for token in answer]).unique()
    for step in range(steps):
        hidden, labels = _blocks(drafter, table, *texts[step % len(texts)])
        if step % 10 == 0:
            rivals = torch.cat([rivals, (hidden.detach() @ table.T).topk(2).indices.flatten()]).unique()
        F.cross_entropy(hidden @ table[rivals].T, torch.searchsorted(rivals, labels)).backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return save(folder, CONFIG, drafter.state_dict())


def _blocks(drafter, table, start, ids, features):
    """Blocks at random anchors, in one pass. Each sees the context strictly before its anchor, and itself."""
    anchors = start + torch.randperm(len(ids) - start - 1)[:ANCHORS]
    positions, context = anchors[:, None] + torch.arange(BLOCK), torch.arange(len(ids))
    blocks = torch.full_like(positions, MASK)
    blocks[:, 0] = ids[anchors]
    owner = anchors.repeat_interleave(BLOCK)[:, None]
    hidden = drafter(
        position_ids=torch.cat([context, positions.flatten()])[None],
        attention_mask=torch.cat([context < owner, owner == owner.T], dim=1)[None, None],
        noise_embedding=table[blocks.flatten()][None],
        target_hidden=features,
    ).view(len(anchors), BLOCK, -1)
    labelled = (positions > anchors[:, None]) & (positions < len(ids))
    return hidden[labelled], ids[positions[labelled]]
