import torch

from engine_harness import GREEDY, Harness, Oracle
from family_cases.deepseek import CASES
from latent_checks import LatentChecks
from specfleet_kernels.reference import ReferenceKernels


class TestTritonLatent(LatentChecks):
    pass


def test_deepseek_has_the_same_bits_with_drafts_and_follows_the_reference(kernels, tmp_path):
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 8, "kv_lora_rank": 64}
    CASES["deepseek-v3"].write(tmp_path, num_attention_heads=2, num_key_value_heads=2, **sizes)
    prompt = [7, 8, 9]
    oracle = Oracle()
    harness = Harness(kernels, tmp_path, [oracle], warm=kernels.device.type == "cuda")
    [plain] = harness.generate([prompt], 4, 0, GREEDY)
    oracle.texts = [prompt + plain.tokens]
    assert harness.generate([prompt], 4, 3, GREEDY)[0].same_bits(plain)
    assert harness.accepted > 0

    [expected] = Harness(ReferenceKernels(), tmp_path, [], warm=False).generate([prompt], 1, 0, GREEDY)
    torch.testing.assert_close(plain.logits[0], expected.logits[0], rtol=0, atol=0.06)
