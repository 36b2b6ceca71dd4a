"""OpenAI's chat and completions APIs, with vLLM's extensions.

The OpenAPI document publishes the names and the docstrings of the classes that describe bodies. So those classes keep
their names, and are explained in comments.
"""

COMPLETIONS_PATH = "/v1/completions"
CHAT_PATH = "/v1/chat/completions"
TOKENIZE_PATH = "/tokenize"
DETOKENIZE_PATH = "/detokenize"
TOKENIZER_INFO_PATH = "/tokenizer_info"
MODELS_PATH = "/v1/models"
