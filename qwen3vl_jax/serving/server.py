"""The process: HTTP in one thread, and the engine in the main one, which also hears the signals."""

import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType

import jax
import uvicorn
from prometheus_client import start_http_server

from qwen3vl_jax.api import Model
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.serving.app import Service, make_app
from qwen3vl_jax.serving.jobs import Intake
from qwen3vl_jax.serving.settings import Settings


def run(settings: Settings, load: Callable[[], Model], tell: Callable[[str], None]) -> bool:
    """Serves until SIGTERM or SIGINT, and finishes what is running. Returns whether the engine stayed sound."""
    service = Service(settings)
    jax.monitoring.register_event_duration_secs_listener(service.metrics.on_jax_event)
    # The ports come first: one that is taken should not cost the minutes of loading and compiling.
    listener = _listen(service, tell)
    # Clients keep idle connections for up to a minute. Closing ours sooner would race with their next request.
    config = uvicorn.Config(make_app(service), loop="asyncio", log_config=None, lifespan="off", timeout_keep_alive=75)
    server = uvicorn.Server(config)

    def serve() -> None:
        try:
            server.run([listener])
        finally:
            service.worker.stop()

    http = threading.Thread(target=serve, name="http", daemon=True)
    http.start()
    model = load()
    tell(f"Compiling {len(model.engine.steps.all_programs)} programs, or reading them from the compilation cache.")
    model.engine.warm_up()
    intake = Intake(model, settings.media)

    def stop(number: int, frame: FrameType | None) -> None:
        server.should_exit = True
        # Even when forced, uvicorn waits for open connections from Python 3.12 on.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        tell("Stopping once the requests in progress are answered. Ctrl-C stops at once.")

    # Until here nothing was running, so a signal could simply end the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    service.metrics.engine = model.engine.stats()
    service.intake.set_result(intake)
    sizes = model.engine.sizes
    tell(f"Ready, with a context of {sizes.max_model_len:,} tokens and a cache of {sizes.kv_cache_tokens:,}.")
    service.worker.run(model.engine)
    while http.is_alive():
        http.join(0.5)
    return not service.worker.failed


def _listen(service: Service, tell: Callable[[str], None]) -> socket.socket:
    host, port, metrics_port = service.settings.host, service.settings.port, service.settings.metrics_port
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
        # Connections inherit this. Without it a token can wait 40 ms for the last one to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if metrics_port is not None and metrics_port != listener.getsockname()[1]:
            exporter, _ = start_http_server(port := metrics_port, host, service.metrics.registry)
            tell(f"Metrics on http://{shown}:{exporter.server_port}/metrics")
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise SetupError(f"Cannot listen on {shown}:{port}: {reason}. Choose another host or port.") from None
    tell(f"Listening on http://{shown}:{listener.getsockname()[1]}")
    return listener
