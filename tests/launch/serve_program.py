"""`python -m tests.launch.serve_program MODEL` is a user's program for Ray Serve, which checks what it sees."""

import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
from transformers import AutoTokenizer

import enfilade
from enfilade.parallel.ray.compat import logs_folder
from tests import oracle
from tests.checkpoints import nudge_one_weight
from tests.launch.web import CHAT, COMPLETIONS, ENDLESS, ask, begin, sdk
from tests.waiting import eventually

KEY = "a-secret-key"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
TURN = [{"role": "user", "content": "Hello"}]
QUICK = {"upscale_delay_s": 0, "downscale_delay_s": 15, "look_back_period_s": 5, "metrics_interval_s": 1}


class Deployed:
    def __init__(self, model, address, prefix=""):
        self.address, self._prefix = address, prefix
        self._client = sdk(f"http://{address}{prefix}", KEY)
        tokenizer = AutoTokenizer.from_pretrained(model)
        prompt = tokenizer.apply_chat_template(TURN, add_generation_prompt=True, return_dict=False)
        self._wanted = oracle.greedy(model, prompt, 48, eos_token_id=None)
        self.answered = 0

    def stream(self):
        extra = {"ignore_eos": True, "return_token_ids": True}
        settings = {"temperature": 0, "max_tokens": 48, "stream": True, "extra_body": extra}
        chunks = list(self._client.chat.completions.create(model="tiny", messages=TURN, **settings))
        assert len(chunks) > 1
        assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == self._wanted
        self.answered += 1

    def status(self):
        code, status = ask(self.address, f"{self._prefix}/status", headers=AUTHORISED)
        assert code == 200, status
        return status

    @contextmanager
    def load(self, clients):
        """Yields a function that takes a new number of clients. Any failed request fails the program."""
        wanted, done = [clients], threading.Event()

        def work(number):
            while not done.wait(0 if number < wanted[0] and wanted[0] > 1 else 1):
                if number < wanted[0]:
                    self.stream()

        with ThreadPoolExecutor(clients) as pool:
            workers = [pool.submit(work, number) for number in range(clients)]
            try:
                yield lambda count: wanted.__setitem__(0, count)
            finally:
                done.set()
        for worker in workers:
            worker.result()


def replica_states():
    from ray import serve

    return serve.status().applications["default"].deployments["enfilade"].replica_states


def logs(names="*"):
    return "".join(path.read_text(errors="replace") for path in (logs_folder() / "serve").glob(f"{names}.log"))


def check_guards(app):
    address = app.address
    assert ask(address, "/health")[0] == 200
    assert [ask(address, path)[0] for path in ("/v1/models", "/metrics", "/status")] == [401] * 3
    assert ask(address, CHAT, {"messages": TURN}, {"Authorization": "Bearer wrong"})[0] == 401
    assert ask(address, CHAT, {"messages": TURN}, AUTHORISED | {"Origin": "https://other.example"})[0] == 403
    assert ask(address, CHAT, {"messages": 7}, AUTHORISED)[0] == 400
    assert ask(address, CHAT, b" " * (2**24 + 1), AUTHORISED)[0] == 413
    with closing(begin(address, "/v1/models", headers=AUTHORISED | {"X-Request-Id": "mine"})) as connection:
        assert connection.getresponse().getheader("x-request-id") == "mine"
    with closing(begin(address, COMPLETIONS, ENDLESS | {"stream": True}, AUTHORISED)) as connection:
        assert connection.getresponse().read(6) == b"data: "
        assert app.status()["load"]["running"] == 1
        connection.sock.shutdown(socket.SHUT_RDWR)
    eventually(lambda: app.status()["load"]["running"] == 0, 20)


def check_scaling(app):
    engines = {}

    def both_have_served():
        status = app.status()
        engines[status["replicas"][0]["pid"]] = status["load"]["generated_tokens"]
        return len(engines) == 2 and all(engines.values())

    assert replica_states() == {"RUNNING": 1}
    with app.load(8) as set_clients:
        eventually(both_have_served, 600)
        assert replica_states() == {"RUNNING": 2}
        set_clients(1)
        eventually(lambda: replica_states() == {"RUNNING": 1}, 600)
    eventually(lambda: sum(map(psutil.pid_exists, engines)) == 1)
    print(f"{app.answered} streams, from one replica to two and back", flush=True)


def check_later_replicas_refuse_other_weights(app, model):
    nudge_one_weight(model)
    with app.load(8):
        eventually(lambda: "has changed since the application was built" in logs(), 600)
        assert replica_states()["RUNNING"] == 1
    assert KEY not in logs()


def check_ranks_in_the_placement_group(model, address):
    import ray
    from ray import serve
    from ray.core.generated.gcs_pb2 import ActorTableData

    app = Deployed(model, address, "/stages")
    built = enfilade.build_serve_app(model, pp=2, served_model_name="tiny", api_key=KEY, max_replicas=1)
    serve.run(built, name="stages", route_prefix="/stages")
    app.stream()
    assert ask(address, "/stages/health")[0] == 200
    (group,) = [key for key, entry in ray.util.placement_group_table().items() if entry["state"] == "CREATED"]
    actors = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    groups = {actor.pid: actor.placement_group_id.hex() for actor in map(ActorTableData.FromString, actors)}
    pids = [rank["pid"] for rank in app.status()["ranks"]]
    assert [groups[pid] for pid in pids] == [group] * 2
    serve.delete("stages")
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def main(model):
    os.environ["RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S"] = "1"
    os.environ["RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S"] = "1"
    enfilade.init_ray(num_cpus=2)
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"port": port})
    check_ranks_in_the_placement_group(model, f"127.0.0.1:{port}")
    app = Deployed(model, f"127.0.0.1:{port}")
    access = {"served_model_name": "tiny", "api_key": KEY, "allowed_origins": "https://chat.example"}
    serve.run(enfilade.build_serve_app(model, max_num_seqs=4, autoscaling_config=QUICK, **access))
    app.stream()
    check_guards(app)
    check_scaling(app)
    check_later_replicas_refuse_other_weights(app, model)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception:
        print(logs("controller*"))  # They go with the private Ray.
        raise
