"""GRPO teaches a small language model to answer sums correctly and briefly, in Torch."""

import argparse
import itertools
import random
import re

import torch
from curves import save_curves
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rlcore import losses

PROMPTS, GROUP, MAX_TOKENS = 4, 8, 14  # prompts per update, replies per prompt, tokens per reply
MICRO_BATCH, MAX_HELD_OUT = 16, 200


def encode(tokenizer, pairs):
    """Return the prompts' tokens and attention mask, padded on the left."""
    chats = [
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is {a} + {b}?"},
        ]
        for a, b in pairs
    ]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )


def complete(model, tokenizer, pairs, **sampling):
    """Return the tokens and masks of prompts with their completions, the rewards, and the texts."""
    prompts = encode(tokenizer, pairs).to(model.device)
    sequences = model.generate(**prompts, max_new_tokens=MAX_TOKENS, **sampling)
    completions = sequences[:, prompts.input_ids.shape[1] :]
    is_end = torch.isin(
        completions, torch.tensor(model.generation_config.eos_token_id).to(sequences)
    )
    valid = is_end.cumsum(1) - is_end.long() == 0  # up to and including the first end token

    # A reply earns 1 if it ends in time, and its last number is the sum.
    texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
    is_right = [
        re.findall(r"\d+", text)[-1:] == [str(a + b)]
        for text, (a, b) in zip(texts, pairs, strict=True)
    ]
    rewards = (is_end.any(1) & torch.tensor(is_right, device=model.device)).float()
    attended = torch.cat([prompts.attention_mask, valid], 1)
    return {"sequences": sequences, "attended": attended, "valid": valid}, rewards, texts


def score(model, sequences, attended, valid):
    """Return the log-probabilities and entropies of the completions' tokens."""
    positions = (attended.cumsum(1) - 1).clamp(min=0)
    hidden = model.base_model(sequences, attention_mask=attended, position_ids=positions)[0]
    head, length = model.get_output_embeddings(), valid.shape[1]
    return losses.linear_token_log_probs(
        hidden[:, -length - 1 : -1],  # each token is predicted from the position before it
        head.weight,
        sequences[:, -length:],
        bias=head.bias,
        valid=valid,
        softcap=getattr(model.config, "final_logit_softcapping", None),
        entropy=True,
    )


def learn(model, optimizer, batch, rewards):
    """Take one step on fresh samples, and return the mean entropy of the tokens that took part."""
    advantages = losses.group_advantages(rewards.reshape(PROMPTS, GROUP)).flatten()
    informative = advantages.nonzero()[:, 0]  # a group of equal rewards teaches nothing
    num_tokens, entropy = batch["valid"][informative].sum(), 0.0
    if not num_tokens:
        return None
    optimizer.zero_grad()
    for rows in informative.split(MICRO_BATCH):
        micro_batch = {name: x[rows] for name, x in batch.items()}
        log_probs, entropies = score(model, **micro_batch)
        loss = losses.grpo_loss(
            log_probs,
            log_probs,  # also the old ones, since each batch is used for only one step
            advantages[rows],
            micro_batch["valid"],
            normalize="token",
            denominator=num_tokens,  # of the whole batch, so that the micro-batches' losses add up
        )
        loss.backward()
        entropy += float(entropies.detach().sum() / num_tokens)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return entropy


def evaluate(model, tokenizer, pairs):
    """Return the share of greedy replies that earn the reward, and show one."""
    _, rewards, texts = complete(model, tokenizer, pairs, do_sample=False)
    print(f"What is {pairs[0][0]} + {pairs[0][1]}? -> {texts[0]!r}")
    return float(rewards.mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a chat model's name on the Hugging Face Hub, or its folder",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--largest", type=int, default=49, help="the largest number to be added")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve")
    args = parser.parse_args()
    if args.largest < 1:
        parser.error("--largest must be at least 1")

    torch.manual_seed(args.seed)
    random.seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    # The model's own sampling settings would make its samples differ from the policy being learnt.
    model.generation_config = GenerationConfig(
        eos_token_id=model.generation_config.eos_token_id, pad_token_id=tokenizer.pad_token_id
    )
    optimizer = torch.optim.Adam(model.parameters(), args.learning_rate, fused=True)

    # Each pair occurs once, in a random order, so no held-out a + b is trained on as b + a.
    pairs = list(itertools.combinations_with_replacement(range(args.largest + 1), 2))
    pairs = [pair[:: random.choice((1, -1))] for pair in random.sample(pairs, len(pairs))]
    count = min(MAX_HELD_OUT, max(1, len(pairs) // 5))
    held_out, training = pairs[:count], pairs[count:]

    before, curve = evaluate(model, tokenizer, held_out), {}
    with tqdm(range(1, args.steps + 1), unit="step") as progress:
        for step in progress:
            asked = [pair for pair in random.choices(training, k=PROMPTS) for _ in range(GROUP)]
            batch, rewards, _ = complete(model, tokenizer, asked, do_sample=True, top_k=0)
            entropy = learn(model, optimizer, batch, rewards)
            curve[step] = float(rewards.mean())
            progress.set_postfix(reward=curve[step], entropy=entropy)
    after = evaluate(model, tokenizer, held_out)

    means, fifth = torch.tensor(list(curve.values())), max(1, args.steps // 5)
    print(f"mean reward in the first fifth of the steps: {means[:fifth].mean():.3f}")
    print(f"mean reward in the last fifth of the steps: {means[-fifth:].mean():.3f}")
    print(f"success rate on {count} held-out sums: {after:.3f}, from {before:.3f}")
    if args.plot:
        title = "GRPO on addition"
        save_curves(args.plot, {None: curve}, title, goal=1, measure="mean reward", unit="updates")


if __name__ == "__main__":
    main()
