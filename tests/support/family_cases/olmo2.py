"""OLMo 2."""

from family_harness import UNALIGNED, FamilyCase


# With no norm before its first block, the model needs embeddings as large as its blocks' results.
def enlarge_embeddings(model):
    embeddings = model.get_input_embeddings().weight
    embeddings.div_(embeddings.std())


CASES = {
    "olmo2": FamilyCase("olmo2", {"num_key_value_heads": 2}, edit=enlarge_embeddings),
    "olmo2-odd": FamilyCase("olmo2", UNALIGNED, edit=enlarge_embeddings, is_variant=True),
}
