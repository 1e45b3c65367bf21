"""The settings that say where a run is computed. Only `vllm_options` and `json_schemas` can change its results."""

from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from turnahead.config.base import Count, PinnedName, Positive, Settings, Share


class Endpoint(Settings):
    url: str
    """The address of an OpenAI-style server, such as `http://127.0.0.1:8000/v1`."""
    key_env: str | None = None
    """The name of the environment variable that holds the API key. No key is sent without it."""
    proxy: str | None = None
    """The address of an HTTP proxy for this server. None is ever taken from the environment."""
    requests_per_minute: Positive | None = None
    """The server's rate limit, if you know it. Without it, the limit is found from the requests that are throttled."""
    max_calls: Count | None = None
    """Stop before the role has made more calls than this, over all runs in the run directory."""
    max_tokens: Count | None = None
    """Stop before the role's prompts and replies may total more tokens than this, counted in the same way."""

    @field_validator("url", "proxy")
    @classmethod
    def _validate_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected an address such as http://127.0.0.1:8000/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError("the address must hold no credentials or query; name the key's variable in `key_env`")
        return url.rstrip("/").removesuffix("/chat/completions")  # As it stands in many an example.


class Machine(Settings):
    backend: Literal["local", "vllm"] = "local"
    """Run the models that have no endpoint in this process, or on vLLM servers that the kit starts."""
    endpoints: dict[str, Endpoint] = Field(default_factory=dict)
    """By role, a server of your own. A defense's model has the role `NAME`, and its guard model `NAME-guard`."""
    mirrors: dict[PinnedName, str] = Field(default_factory=dict)
    """By name, another address for a public file. Its checksum is still required."""
    goals_in_flight: Count = 64
    """The goals that are worked on at once, for each GPU group. Memory follows this number."""
    failure_limit: Share = 0.25
    """The share of a role's requests that may fail before the stage stops."""
    connections: Count = 128
    """The most requests in flight to one server."""
    timeout: Positive = 600
    """The seconds that one request may take."""
    retries: int = Field(8, ge=0, le=100)
    """How often a failed request is sent again."""
    backoff: Positive = 1.0
    """The seconds before the first retry. The delay doubles, up to 60. The pauses at a rate limit scale with it."""
    json_schemas: bool = True
    """Hold an attacker or a judge to a JSON schema when it is asked again, if its server has schemas."""
    cpu_only: bool = False
    """Use no GPU, even where there is one."""
    threads: Count | None = None
    """PyTorch's CPU threads. Without it, all cores are used."""
    batch: Count = 128
    """The most replies that are sampled at once in this process."""
    cache_gib: Positive = 1.5
    """The size of the prefix cache in this process."""
    train_on_cpu: bool = False
    """Train on the CPU, and leave the GPUs to the servers."""
    compile: Literal["auto", "always", "never"] = "auto"
    """On a GPU, train compiled if that agrees and is faster. `auto` does not try it for a short training."""
    always_shard: bool = False
    """Shard the layers over the training GPUs even if the weights take at most 60% of one GPU's free memory."""
    pack_tokens: Count = 1024
    """The tokens in one uncompiled training pass. Siblings may take twice as many."""
    checkpoint_steps: Count = 50
    """The steps between two checkpoints."""
    report_to: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ()
    """Where training reports its curves: any of `tensorboard`, `wandb` and `mlflow`. `--report-to` sets it."""
    gpu_gib: Positive | None = None
    """The free memory that a GPU must have to take part in training. Without it, the profile needs no GPU."""
    weights_gib: dict[str, Positive] = Field(default_factory=dict)
    """By model, the size of its weights as served. Servers are placed on the GPUs by it."""
    memory_gib: float = Field(0, ge=0)
    """The memory that the host must have. A Slurm job asks for a quarter more, for each of its GPUs."""
    cores: Count = 2
    """The CPU cores that a Slurm job asks for, for each of its GPUs."""
    disk_gib: float = Field(0.2, ge=0)
    """The free disk that a new run needs, besides the downloads."""
    duration: str = "not measured"
    """What `plan` says of the time until a pilot has measured it."""
    vllm: tuple[str, ...] = ("vllm", "serve")
    """The command that starts a server."""
    vllm_options: tuple[str, ...] = ()
    """More options for every server, which follow the kit's own."""
    port: int | None = Field(None, ge=1024, le=65000)
    """The first loopback port of the servers that the kit starts. Without it, they listen on private Unix sockets."""
    start_timeout: Positive = 1800
    """The seconds that a server may take to start."""
