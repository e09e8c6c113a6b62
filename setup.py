import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.search(r'__version__ = "(.+)"', (HERE / "hintrl/version.py").read_text())[1]

setup(
    name="hintrl",
    version=VERSION,
    description="Hint-guided reinforcement learning for language models, in JAX",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["hintrl", "hintrl.*"]),
        *(f"hintrl.configs{part}" for part in ("", ".backbones", ".experiments")),
    ],
    package_dir={"hintrl": "hintrl", "hintrl.configs": "configs"},
    package_data={"hintrl": ["py.typed", "reporting/page.*", "demo/published.jsonl"]},
    install_requires=[
        "jax>=0.10.2",
        "flax>=0.12.8",
        "optax>=0.2.6",
        "orbax-checkpoint>=0.12.13",
        "transformers>=5.27,<6",
        "huggingface-hub",
        "tokenizers",
        "safetensors>=0.6",
        "sentencepiece==0.2.1",  # 0.2.3 fails under protobuf 6, which SwanLab needs
        "protobuf",  # transformers converts SentencePiece models with it
        "jinja2",  # chat templates
        "math-verify>=0.9,<0.10",
        "ml-collections>=1.1",
        "numpy>=2",
        "scipy",
        "etils[epath]",
        "pyarrow",
        "openai>=2",
        "chardet>=7.8",
        "pydantic>=2.6",  # converts a tool's arguments
        "cloudpickle>=3",  # takes tools to their worker processes
        "filelock",
        "tabulate",
        "tqdm",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        "gpu": ["jax[cuda12]"],
        "gpu-compiler": [
            "jax[cuda12-local]",
            "nvidia-cuda-nvcc-cu12",
        ],  # for `hintrl plan`, on a machine that has no GPU
        "gcs": ["gcsfs"],
        "report": ["plotly>=6", "matplotlib"],
        "tensorboard": ["tensorboardX"],
        "wandb": ["wandb"],
        "swanlab": ["swanlab>=0.8"],
        "datasets": ["datasets>=4"],
        "gym": ["reasoning-gym>=0.1.25"],
        # torch runs transformers' own models, which the tests compare with.
        "test": [
            *("pytest", "pytest-xdist", "hypothesis", "torch==2.13.0", "peft", "datasets>=4"),
            *("tensorboardX", "tensorboard", "wandb", "swanlab>=0.8", "nbclient", "ipykernel", "matplotlib"),
            *("plotly>=6", "playwright", "reasoning-gym>=0.1.25", "openenv>=0.10", "psutil"),
        ],
        "lint": ["ruff", "mypy", "import-linter"],
    },
    entry_points={"console_scripts": ["hintrl = hintrl.cli:main"]},
)
