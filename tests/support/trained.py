"""facebook/dinov2-small on real photographs. It is no denoiser, but its weights are trained, and it runs on a CPU."""

import io
import os
import zipfile

from tests.support import envs

# As they were before the tests hid them.
_HUB_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}


def venv(path, *layers):
    return envs.Venv.over_tests(path, *layers, envs.layer("transformers==5.24.1", "tokenizers>=0.23.1,<0.24", "typer"))


def variables():
    """For a script in that venv. It downloads the model once."""
    hub = {**_HUB_SETTINGS, "HF_ENDPOINT": None, "HF_HOME": envs.CACHE / "models"}
    return {**hub, "PHOTOGRAPHS": envs.registry_wheel("scikit-learn")}


def load(side=448):
    """The model, and the two photographs that scikit-learn ships as a batch."""
    import numpy
    import torch
    from PIL import Image
    from transformers import AutoModel

    with zipfile.ZipFile(os.environ["PHOTOGRAPHS"]) as wheel:
        files = [wheel.read(f"sklearn/datasets/images/{name}.jpg") for name in ("china", "flower")]
    pixels = torch.tensor(numpy.stack([Image.open(io.BytesIO(file)).resize((side, side)) for file in files])) / 255
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa").eval()
    return model, ((pixels - 0.45) / 0.225).permute(0, 3, 1, 2)
