"""Running a sentence embedding model with ONNX Runtime."""

import hashlib
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

from skillrack.types.errors import ConfigError
from skillrack.types.text import replace_surrogates, shorten

# Small sentence models are trained on texts of this length, and the time grows with each token.
_MAX_TOKENS = 128
_POOLED_OUTPUT = "sentence_embedding"


class OnnxModel:
    """Safe to use from any thread. Raises ConfigError if the files cannot be loaded."""

    def __init__(self, tokenizer: Path, weights: Path) -> None:
        options = onnxruntime.SessionOptions()
        # The other cores belong to the host.
        options.intra_op_num_threads = 1
        try:
            self._tokenizer = Tokenizer.from_file(tokenizer).compile()
            self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            message = f"The model in {tokenizer.parent} cannot be loaded: {shorten(str(error), 300)}"
            raise ConfigError(message, "Replace its files, or name another model.") from error
        self._inputs = [each.name for each in self._session.get_inputs()]
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = _POOLED_OUTPUT if _POOLED_OUTPUT in outputs else outputs[0]
        digest = hashlib.sha256(tokenizer.read_bytes())
        with weights.open("rb") as file:
            self.digest = hashlib.file_digest(file, lambda: digest).hexdigest()

    def embed(self, text: str) -> list[float]:
        # One text at a time: in a quantized model, a vector would depend on the other texts of its batch.
        tokens = self._tokenizer.encode(replace_surrogates(text), padding=None, truncation=Truncation(_MAX_TOKENS))
        values = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        inputs = {name: np.array([values[name]], dtype=np.int64) for name in self._inputs}
        output = self._session.run([self._output], inputs)[0][0]
        # A model without a pooled output gives a vector for each token.
        vector: list[float] = (output.mean(axis=0) if output.ndim == 2 else output).tolist()
        return vector
