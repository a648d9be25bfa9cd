"""``torch_programs.py NAME OUT``: PyTorch and vLLM programs that know nothing of cotenant. Each saves its results."""

import json
import os
import sys
from pathlib import Path

import torch


def _model():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(2048, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 2048, bias=False)]
    return torch.nn.Sequential(*layers, torch.nn.LayerNorm(2048)).cuda().bfloat16()


def _input(rows):
    return torch.randn(rows, 2048, generator=torch.Generator().manual_seed(rows)).cuda().bfloat16()


def pytorch():
    results, model, exact = {}, _model(), _model().float()
    with torch.no_grad():
        for rows in (1, 50, 20_000):
            model(-_input(rows))  # tuning leaves right answers in memory
            results[f"eager {rows}"] = model(_input(rows))[:: 1 + rows // 100]
            results[f"exact eager {rows}"] = exact(_input(rows)[:: 1 + rows // 100].float())
        side, x = torch.cuda.Stream(), _input(64)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            results["side stream"] = model(x)
        torch.cuda.current_stream().wait_stream(side)
        results["exact side stream"] = exact(x.float())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x)
        for scale in range(200):
            x.copy_(_input(64) * (scale % 3 + 1))
            graph.replay()
        results["graph"], results["exact graph"] = y.clone(), exact(x.float())
        compiled = torch.compile(model, mode="reduce-overhead")
        for _ in range(8):
            results["compiled"] = compiled(_input(24)).clone()
        results["exact compiled"] = exact(_input(24).float())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        (model(x := _input(16_384)) - x).float().square().mean().backward()
        optimiser.step()
    return results | {"gradient": model[0].weight.grad[:64]}


def library():
    """cuBLAS, on shapes for which it fills the card with clusters; and seeded random numbers."""
    results = {}
    torch.manual_seed(0)
    for m, n, k in [(64, 8192, 2048), (64, 2048, 8192), (24, 2048, 8192), (4096, 8192, 2048), (8192, 2048, 16384)]:
        x, w = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        for layout, operands in (("nt", (x, w.T)), ("tn", (x.T.contiguous().T, w.T.contiguous()))):
            y = torch.mm(*operands, out=x.new_full((m, n), torch.nan))
            results[f"{m}x{n}x{k} {layout}"] = y.float().sum(1)
    return results


def _write_weights(folder):
    """vLLM's dummy weights are so small that the logits would vanish in rounding."""
    from safetensors.torch import save_file

    from experiments.llamas import SHAPES

    hidden, inner, layers, _, vocabulary = SHAPES["tiny"]
    block = {f"self_attn.{name}_proj": (hidden if name in "qo" else 1024, hidden) for name in "qkvo"}
    block |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    block |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}
    torch.manual_seed(0)
    weights = {
        f"{name}.weight": (torch.randn(shape) * shape[1] ** -0.5 if shape[1:] else torch.ones(shape)).bfloat16()
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")


@torch.no_grad()
def _exact_logits(folder, tokens, count):
    from transformers import LlamaForCausalLM

    logits = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits[:, -count:].flatten(0, 1)
    return logits - logits.mean(1, keepdim=True)


def prefill():
    """FlashAttention over 16 prompts, with Llama-70B's heads."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    calls = []

    def attend(**given):
        calls.append(1)
        return flash_attn_varlen_func(**given)

    if "COTENANT_PLAN" in os.environ:  # as the plugin does in a worker
        from cotenant_adapters.vllm_attention import instead_of_attention

        attend = instead_of_attention(attend)
    torch.manual_seed(0)
    q, cache = (torch.randn(shape, device="cuda").bfloat16() for shape in ((8192, 64, 128), (512, 16, 8, 256)))
    counts, scales = torch.arange(512, dtype=torch.int32, device="cuda"), torch.ones(1, device="cuda").expand(16, 8)
    given = {"q": q, "k": cache[..., :128], "v": cache[..., 128:], "out": torch.empty_like(q), "k_descale": scales}
    given |= {"cu_seqlens_q": 512 * counts[:17], "seqused_k": counts[:16] * 0 + 512, "block_table": counts.view(16, 32)}
    for _ in range(20):
        out = attend(**given, max_seqlen_q=512, max_seqlen_k=512, softmax_scale=0.09, causal=True, fa_version=3)
    return {"out": out[::31], "calls": torch.tensor(len(calls))}


def _logprobs(**options):
    from vllm import LLM, SamplingParams

    from experiments.llamas import ENVIRONMENT, write_model

    os.environ.update(ENVIRONMENT)
    folder = write_model(Path(sys.argv[2]).parent, "tiny")
    _write_weights(folder)
    options |= {"skip_tokenizer_init": True, "max_num_seqs": 8, "max_model_len": 1024}
    llm = LLM(str(folder), kv_cache_memory_bytes=1 << 28, gpu_memory_utilization=0.05, max_logprobs=-1, **options)
    prompts = [{"prompt_token_ids": list(range(1000 * row, 1000 * row + 300))} for row in range(1, 6)]
    # One token is allowed, so that both runs go on alike.
    sampling = SamplingParams(temperature=0, max_tokens=12, logprobs=-1, allowed_token_ids=[7], detokenize=False)
    steps = [step for each in llm.generate(prompts, sampling, use_tqdm=False) for step in each.outputs[0].logprobs]
    values = torch.tensor([[step[token].logprob for token in sorted(step)] for step in steps], dtype=torch.float64)
    tokens = torch.tensor([each["prompt_token_ids"] + [7] * 11 for each in prompts])
    return {"logits": values - values.mean(1, keepdim=True), "exact": _exact_logits(folder, tokens, 12)}


def vllm_bf16():
    return _logprobs()


def vllm_fp8():
    return _logprobs(quantization="fp8")


if __name__ == "__main__":
    torch.save({name: value.cpu() for name, value in globals()[sys.argv[1]]().items()}, sys.argv[2])
    print(json.dumps("saved"))
