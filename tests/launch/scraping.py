"""Reads a metrics port, with Prometheus's own parser."""

import http.client
import ssl
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families


def trusting(pki):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(pki / "ca.pem")
    return context


def fetch(address, path="/metrics", *, key=None, context=None):
    if context:
        connection = http.client.HTTPSConnection(address, timeout=60, context=context)
    else:
        connection = http.client.HTTPConnection(address, timeout=60)
    with closing(connection):
        connection.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def families(address, **settings):
    status, text = fetch(address, **settings)
    assert status == 200, text
    return list(text_string_to_metric_families(text))


def scrape(address, **settings):
    """Each sample's value, by its name and the values of its own labels: `vllm:request_success_total/stop`.

    Those of several replicas are added up.
    """
    values = {}
    for sample in (sample for family in families(address, **settings) for sample in family.samples):
        own = [value for label, value in sorted(sample.labels.items()) if label not in ("model_name", "engine")]
        key = "/".join([sample.name, *own])
        values[key] = values.get(key, 0) + sample.value
    return values
