"""What hosted services do: redirects, quotas, tokens, payers and proxies."""

import asyncio
import datetime
import email.utils
import gzip
import json
import pickle
import random
import time
import types
from urllib.parse import parse_qsl, urlsplit

import pytest
from servers import HttpServer, gcs_options, s3_options

from wds_tfrec.storage import Storage, retries

CONTENT = random.Random(0).randbytes(100_003) * 90


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path).put({"a": CONTENT}) as server:
        yield server


@pytest.fixture
def other(server):
    """A second origin with the same files."""
    with HttpServer(server.folder) as other:
        yield other


@pytest.fixture(params=["http", "gs", "s3"])
def client(request, server):
    return server.reached_by(request.param, "b/a")


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between retries, which are noted and left out."""

    async def sleep(seconds):
        noted.append(seconds)

    noted = []
    instant = types.SimpleNamespace(sleep=sleep, TimeoutError=asyncio.TimeoutError)
    monkeypatch.setattr(retries, "asyncio", instant)
    return noted


def read(storage, url, offset=0):
    with storage.open(url, offset) as stream:
        return stream.read()


def redirect(location):
    return lambda request: (302, {"Location": location}, b"")


def json_answer(value):
    return lambda request: (200, {"Content-Type": "application/json"}, json.dumps(value).encode())


def headers_of(request):
    return {name.lower(): value for name, value in request.headers.items()}


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_redirect_is_sent_as_it_came(server, other, is_absolute):
    signed = "/b/%61?disposition=inline%3B+filename*%3DUTF-8%27%27a%2Fb&Signature=x~%7E"
    server.routes["/link"] = redirect(other.url * is_absolute + signed)
    assert read(Storage(), f"{server.url}/link") == CONTENT
    assert {request.path for request in server.log[1:] + other.log} == {signed}


def test_a_redirect_with_a_bare_space_is_followed(server):
    (server.folder / "b" / "a a").write_bytes(b"abc")
    server.routes["/b/link"] = redirect("a a")
    assert read(Storage(), f"{server.url}/b/link") == b"abc"


@pytest.mark.parametrize("refusal", [400, 403, 404, 302, 503])
def test_a_target_is_used_until_it_expires(server, other, refusal):
    def check_signature(request):
        return None if request.path.endswith(signature) else (refusal, {"Location": "/login"}, b"")

    storage, url = Storage(retries=0), f"{server.url}/link"
    other.routes["/b/a"] = check_signature
    for asked, signature in enumerate(["first", "second"], 1):
        server.routes["/link"] = redirect(f"{other.url}/b/a?Signature={signature}")
        assert [read(storage, url), read(storage, url, 5)] == [CONTENT, CONTENT[5:]]
        assert len(server.log) == asked
    assert b"second" not in pickle.dumps(storage)


def test_a_new_dataset_asks_where_a_link_leads_now(server):
    for name in "xy":
        (server.folder / name).write_text(name)
        server.routes["/latest"] = redirect(name)
        assert read(Storage(), f"{server.url}/latest") == name.encode()


def test_a_link_that_moves_during_a_read_is_an_error(server):
    (server.folder / "b" / "new").write_bytes(CONTENT[::-1])
    server.routes["/link"] = redirect("/b/a")
    with Storage().open(f"{server.url}/link", 0, stop=5) as stream:
        assert stream.read(5) == CONTENT[:5]
        (server.folder / "b" / "a").unlink()
        server.routes["/link"] = redirect("/b/new")
        with pytest.raises(OSError, match="changed"):
            stream.read()


@pytest.mark.parametrize("given_as", ["headers", "client_kwargs", "url"])
def test_credentials_stay_with_their_origin(server, other, given_as):
    headers = {"headers": {"Authorization": "Basic bWU6cHc="}}
    options = {"headers": headers, "client_kwargs": {"client_kwargs": headers}}.get(given_as)
    home = server.url.replace("//", "//me:pw@") if given_as == "url" else server.url
    server.routes.update({"/link": redirect("/hop"), "/hop": redirect(f"{other.url}/b/a")})
    assert read(Storage(storage_options=options), f"{home}/link") == CONTENT
    assert [headers_of(r).get("authorization") for r in server.log] == ["Basic bWU6cHc="] * 2
    assert {headers_of(r).get("authorization") for r in other.log} == {None}


@pytest.mark.parametrize("of_session", [False, True])
@pytest.mark.parametrize("kind", ["headers", "cookies"])
def test_no_header_of_the_users_follows_a_redirect_to_another_origin(
    server, other, kind, of_session
):
    options = {kind: {"X-Anything": "hunter2"}}
    storage = Storage(storage_options={"client_kwargs": options} if of_session else options)
    server.routes.update({"/link": redirect("/hop"), "/hop": redirect(f"{other.url}/b/a")})
    assert read(storage, f"{server.url}/link") == CONTENT
    assert ["hunter2" in str(request.headers) for request in server.log] == [True] * 2
    assert other.log and "hunter2" not in str(other.log)


def test_a_cookie_that_the_server_sets_follows_its_redirect(server):
    server.routes["/link"] = lambda _: (302, {"Location": "/b/a", "Set-Cookie": "seen=1"}, b"")
    assert read(Storage(), f"{server.url}/link".replace("127.0.0.1", "localhost")) == CONTENT
    assert headers_of(server.log[1])["cookie"] == "seen=1"


REASON = "me@example.com lacks storage.objects.get on this key: ask its owner"
REFUSALS = {
    "json": ({}, json.dumps({"error": {"code": 400, "message": REASON}}).encode()),
    "text": ({}, REASON.encode()),
    "gzip": ({"Content-Encoding": "gzip"}, gzip.compress(REASON.encode())),
    "xml": (
        {},
        f"<Error><Code>No</Code><Message>{REASON}</Message><A>hunter2</A></Error>".encode(),
    ),
}


@pytest.mark.parametrize("status", [400, 403, 404, 503])
@pytest.mark.parametrize(
    ("scheme", "form"),
    [("gs", "json"), ("gs", "text"), ("gs", "gzip"), ("s3", "xml"), ("http", "xml")],
)
def test_a_refusal_keeps_its_reason(server, scheme, form, status):
    server.routes["/b/a"] = lambda request: (status, *REFUSALS[form])
    url, options = server.reached_by(scheme, "b/a")
    with pytest.raises(OSError, match=REASON) as caught:
        read(Storage(storage_options=options, retries=0), url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("scheme", "path", "form"), [("gs", "/storage/v1/b/b/o", "json"), ("s3", "/b", "xml")]
)
def test_a_refused_listing_keeps_its_reason(server, scheme, path, form):
    server.routes[path] = lambda request: (403, *REFUSALS[form])
    url, options = server.reached_by(scheme, "b/*")
    with pytest.raises(PermissionError, match=REASON):
        Storage(storage_options=options).expand(url)


def test_a_refusal_that_quotes_the_request_shows_no_secret(server):
    server.routes["/b/a"] = lambda request: (403, {}, f"Not valid: {request}".encode())
    storage = Storage(storage_options={"headers": {"X-Anything": "Word hunter2"}})
    with pytest.raises(PermissionError, match="Not valid") as caught:
        read(storage, f"{server.url}/b/a?anything=hunter3")
    assert "hunter" not in str(caught.value)


def paged_listing(scheme, names):
    """Answers as GCS and S3 do, with 10 names a page."""

    def answer(request):
        query = dict(parse_qsl(urlsplit(request.path).query))
        found = [name for name in names if name.startswith(query["prefix"])]
        first = int(query.get("pageToken") or query.get("continuation-token") or 0)
        page, token = found[first : first + 10], str(first + 10) * (first + 10 < len(found))
        if scheme == "gs":
            items = [{"name": name, "size": "1"} for name in page]
            return json_answer({"items": items, "nextPageToken": token})(request)
        items = "".join(f"<Contents><Key>{name}</Key><Size>1</Size></Contents>" for name in page)
        rest = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}"
        rest = f"{rest}</NextContinuationToken>" * bool(token)
        return 200, {}, f"<ListBucketResult>{items}{rest}</ListBucketResult>".encode()

    return answer


@pytest.mark.parametrize(("scheme", "path"), [("gs", "/storage/v1/b/b/o"), ("s3", "/b")])
@pytest.mark.parametrize(
    ("pattern", "requests"), [("val-*", 10), ("val-[0-9]*", 10), ("val-{00..99}*", 26)]
)
def test_a_glob_lists_all_pages_of_its_prefix_and_no_more(server, scheme, path, pattern, requests):
    wanted = [f"d/val-{number:02}" for number in range(100)]
    server.routes[path] = paged_listing(scheme, [f"d/train-{n}" for n in range(999)] + wanted)
    url, options = server.reached_by(scheme, f"b/d/{pattern}")
    assert Storage(storage_options=options).expand(url) == [f"{scheme}://b/{n}" for n in wanted]
    assert len(server.log) == requests


def test_a_folder_without_an_index_page_is_not_passed_over(server):
    (server.folder / "c").mkdir()
    server.routes["/c/"] = lambda request: (404, {}, b"")
    with pytest.raises(FileNotFoundError, match="/c/ is in its folder's listing but can't be"):
        Storage().expand(f"{server.url}/*/a")


@pytest.mark.parametrize(
    ("location", "message"), [("/link", "redirects 10 times"), ("file:///a", "a web address")]
)
def test_redirects_that_lead_nowhere(server, location, message):
    server.routes["/link"] = redirect(location)
    with pytest.raises(OSError, match=message):
        read(Storage(), f"{server.url}/link")


@pytest.mark.parametrize("form", ["seconds", "date", "quota"])
def test_the_wait_that_a_server_asks_for(server, client, pauses, form):
    server.refusal = {
        "seconds": {"Retry-After": 300},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 300, usegmt=True)},
        "quota": {"RateLimit": '"resolvers";r=0;t=300'},
    }[form]
    server.script.append(429)
    assert read(Storage(storage_options=client[1]), client[0]) == CONTENT
    assert pauses == [pytest.approx(300, abs=0.2 if form != "date" else 60)]
    assert pauses[0] > 300 or form == "date"


def test_a_wait_that_is_too_long_or_makes_no_sense(server, pauses):
    server.script.extend([503, 429])
    server.refusal = {"Retry-After": 86_400}
    with pytest.raises(OSError, match="asks to wait 86400 s"):
        read(Storage(), f"{server.url}/b/a")
    server.refusal = {"Retry-After": "soon"}
    assert read(Storage(), f"{server.url}/b/a") == CONTENT
    assert pauses == [pytest.approx(0.1, abs=0.1)]


def flaky_token(failures):
    from google.auth import credentials, exceptions

    class Token(credentials.Credentials):
        def refresh(self, request):
            if next(outcomes, "works") == "fails":
                raise exceptions.RefreshError(exceptions.TransportError("the issuer is busy"))
            self.token, self.expiry = "dummy", datetime.datetime(2999, 1, 1)

    outcomes = iter(["fails"] * failures)
    return Token()


def test_a_token_that_fails_to_refresh_for_a_while(server, pauses):
    options = {**gcs_options(server.url), "token": flaky_token(4)}
    assert read(Storage(storage_options=options), "gs://b/a") == CONTENT
    assert len(pauses) == 4


def test_a_token_that_never_refreshes(server, pauses):
    options = {**gcs_options(server.url), "token": flaky_token(99)}
    with pytest.raises(PermissionError, match="can't be refreshed: the issuer is busy"):
        read(Storage(storage_options=options), "gs://b/a")


def test_a_lone_401_from_gcs(server, pauses):
    server.script.extend([401, "short", 401])
    assert read(Storage(storage_options=gcs_options(server.url)), "gs://b/a") == CONTENT


def test_the_requester_pays_on_s3(server):
    options = {**s3_options(server.url), "requester_pays": True}
    assert read(Storage(storage_options=options), "s3://b/a") == CONTENT
    assert {headers_of(request).get("x-amz-request-payer") for request in server.log} == {
        "requester"
    }


def test_the_requester_pays_on_gcs(server):
    options = {**gcs_options(server.url), "project": "mine", "requester_pays": True}
    assert read(Storage(storage_options=options), "gs://b/a") == CONTENT
    assert {"userProject=mine" in request.path for request in server.log} == {True}


@pytest.fixture
def proxy(other, monkeypatch):
    """`other` as the proxy of the environment. It serves the files itself."""
    monkeypatch.setenv("http_proxy", other.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return other


def test_the_proxy_of_the_environment(server, client, proxy):
    assert read(Storage(storage_options=client[1]), client[0]) == CONTENT
    assert not server.log
    assert all(request.path.startswith(server.url) for request in proxy.log)


def test_no_proxy(server, client, proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    assert read(Storage(storage_options=client[1]), client[0]) == CONTENT
    assert not proxy.log


def test_a_proxy_can_be_declined(server, proxy):
    storage = Storage(storage_options={"client_kwargs": {"trust_env": False}})
    assert read(storage, f"{server.url}/b/a") == CONTENT
    assert not proxy.log


def test_a_proxy_serves_redirects_and_gcs_listings(server, proxy):
    proxy.routes["/link"] = redirect("/b/a")
    assert read(Storage(), f"{server.url}/link") == CONTENT
    proxy.routes["/storage/v1/b/b/o"] = json_answer({"items": [{"name": "a", "size": "1"}]})
    assert Storage(storage_options=gcs_options(server.url)).expand("gs://b/*") == ["gs://b/a"]
    assert not server.log


def test_hugging_face_is_asked_once_for_a_file(server, other):
    entry = {"type": "file", "oid": "1", "size": len(CONTENT), "path": "a.tfrecord"}
    server.routes = {
        "/api/datasets/me/data": json_answer({"id": "me/data", "sha": "1"}),
        "/api/datasets/me/data/tree/main": json_answer([entry]),
        "/datasets/me/data/resolve/main/a.tfrecord": redirect(f"{other.url}/b/a?Signature=1"),
    }
    storage = Storage(storage_options={"endpoint": server.url, "token": "dummy"})
    [url] = storage.expand("hf://datasets/me/data/*.tfrecord")
    server.log.clear()
    assert [read(storage, url), read(storage, url, 7)] == [CONTENT, CONTENT[7:]]
    assert [headers_of(request)["authorization"] for request in server.log] == ["Bearer dummy"]
    assert {headers_of(request).get("authorization") for request in other.log} == {None}
    assert other.bytes_served == 2 * len(CONTENT) - 7
    with pytest.raises(FileNotFoundError, match="hf://datasets/me/data/b: not found"):
        read(storage, "hf://datasets/me/data/b")
    assert storage.exists("hf://datasets/me/data")


@pytest.mark.parametrize("path", ["/datasets/me/set/resolve/main/a", "/link"])
def test_a_signature_that_is_bound_to_the_range_that_was_asked_for(server, other, path):
    def sign(request):
        span = request.headers.get("Range", "any")
        return 302, {"Location": f"{other.url}/b/a?{key}{span}"}, b""

    def check(request):
        allowed = [f"/b/a?{key}{span}" for span in ("any", request.headers["Range"])]
        return None if request.path in allowed else (403, {}, b"")

    server.routes[path], other.routes["/b/a"], storage = sign, check, Storage()
    for asked, key in enumerate(["first", "renewed"], 1):  # noqa: B007
        futures = [storage.fetch(server.url + path, start, start + 9) for start in range(12)]
        for start, future in enumerate(futures):
            assert b"".join(future.result(60)) == CONTENT[start : start + 9]
        assert path == "/link" or len(server.log) == asked


def test_a_file_that_the_hub_serves_itself(server):
    (server.folder / "resolve").symlink_to(server.folder / "b")
    storage, url = Storage(), f"{server.url}/resolve/a"
    futures = [storage.fetch(url, start, start + 9) for start in range(5)]
    assert [b"".join(f.result(60)) for f in futures] == [CONTENT[n : n + 9] for n in range(5)]
    assert len(server.log) == 6


def test_requests_that_wait_for_a_silent_hub_fail_together(server):
    server.fault_rate, server.faults = 1, ["stall"]
    storage = Storage(timeout=0.3, retries=0)
    futures = [storage.fetch(f"{server.url}/resolve/a", start, start + 9) for start in range(20)]
    assert {type(future.exception(60)) for future in futures} == {TimeoutError}
    assert len(server.log) < 5


def test_s3_signs_once_for_many_ranges_and_again_after_a_refusal(server):
    storage = Storage(storage_options=s3_options(server.url), retries=0)
    server.script.extend([None, None, 403])
    for start in range(4):
        chunks = storage.fetch("s3://b/a", start, start + 9).result(60)
        assert b"".join(chunks) == CONTENT[start : start + 9]
    sent = [headers_of(request) for request in server.log]
    calls = [headers["amz-sdk-invocation-id"] for headers in sent]
    assert calls == [calls[0]] * 3 + [calls[3]] * 2 and calls[0] != calls[3]
    assert not any("range" in headers["authorization"] for headers in sent)
