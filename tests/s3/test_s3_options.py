"""Options and variables, checked by what reaches the server."""

import pytest

import tensorquay as tq
from support.faulty_proxy import answer, stall
from support.stores import MIB, raises_without, random_bytes, read, set_options
from tensorquay_fs import errors, gfile, locate
from tensorquay_s3 import S3Backend
from tensorquay_s3.session import Session
from tensorquay_s3.settings import Settings

LARGE = random_bytes(11 * MIB)


def write(url, data):
    locate(f"{url}/made").write(data)
    return "made"


def copy(url, data):
    gfile.copy(f"{url}/{'large' if data is LARGE else 'small'}", f"{url}/made")
    return "made"


def mark_directory(url, data):
    gfile.mkdir(f"{url}/made")
    return "made/"


WRITES = {
    "put": (write, b"small"),
    "multipart": (write, LARGE),
    "copy": (copy, b"small"),
    "multipart-copy": (copy, LARGE),
    "directory": (mark_directory, b""),
}


@pytest.fixture(params=WRITES)
def kind_of_write(request, s3_server, s3_url, monkeypatch):
    """Makes an object in one of the five ways, and returns what the server then says of it."""
    make, data = WRITES[request.param]
    client, bucket = s3_server.client(), s3_url.removeprefix("s3://")
    if make is copy:
        client.put_object(Bucket=bucket, Key="large" if data is LARGE else "small", Body=data)
    monkeypatch.setenv("S3_MULTI_PART_COPY_PART_SIZE", str(5 * MIB))

    def run():
        made = client.get_object(Bucket=bucket, Key=make(s3_url, data))
        assert made["Body"].read() == data
        assert ("-" in made["ETag"]) == ("multipart" in request.param)
        return made

    return run


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"storage_class": "reduced_redundancy"}, {"StorageClass": "REDUCED_REDUNDANCY"}),
        ({"server_side_encryption": "aes256"}, {"ServerSideEncryption": "AES256"}),
        (
            {"kms_key_id": "test-key"},
            {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "test-key"},
        ),
    ],
    ids=["class", "sse-s3", "sse-kms"],
)
def test_each_kind_of_write_takes_the_option(kind_of_write, monkeypatch, options, expected):
    set_options(monkeypatch, "s3", **options)
    made = kind_of_write()
    assert {name: made.get(name, "").rpartition("kms:")[2] for name in expected} == expected


def test_each_request_of_each_kind_of_write_offers_to_pay(kind_of_write, s3_proxy, monkeypatch):
    set_options(monkeypatch, "s3", requester_pays=True)
    kind_of_write()
    assert {r.headers.get("x-amz-request-payer") for r in s3_proxy.requests} == {"requester"}


def test_every_other_request_offers_to_pay(s3_url, s3_proxy, monkeypatch):
    set_options(monkeypatch, "s3", requester_pays=True)
    for name in "ab":
        locate(f"{s3_url}/d/{name}").write(b"x")
    assert (read(f"{s3_url}/d/a"), locate(s3_url).open_uploads()) == (b"x", [])
    gfile.remove(f"{s3_url}/d/a")
    gfile.rmtree(f"{s3_url}/d")
    assert {r.method for r in s3_proxy.requests} == {"PUT", "GET", "HEAD", "POST", "DELETE"}
    assert {r.headers.get("x-amz-request-payer") for r in s3_proxy.requests} == {"requester"}


def test_a_kms_key_that_does_not_exist_is_an_error_and_writes_nothing(minio, s3_url, monkeypatch):
    set_options(monkeypatch, "s3", kms_key_id="no-such-key")
    with pytest.raises(errors.OpError, match="key"):
        locate(f"{s3_url}/file").write(b"x")
    assert gfile.listdir(s3_url) == []


def test_a_store_without_conditional_writes_names_the_option(s3_url, s3_proxy, monkeypatch):
    refusal = answer(501, "<Error><Code>NotImplemented</Code></Error>")
    s3_proxy.inject(refusal, lambda r: r.method == "PUT" and "if-none-match" in r.headers, None)
    with pytest.raises(errors.UnimplementedError, match="conditional_writes"):
        tq.save(f"{s3_url}/ckpt", {"step": 1})
    set_options(monkeypatch, "s3", conditional_writes=False)
    tq.save(f"{s3_url}/ckpt", {"step": 2})
    assert tq.load(f"{s3_url}/ckpt") == {"step": 2}


@pytest.mark.parametrize(
    "variables",
    [
        {"S3_ENDPOINT": "http://{}/"},
        {"S3_ENDPOINT": " {}\r", "S3_USE_HTTPS": "0"},
        {"S3_ENDPOINT": "HTTP://{}", "S3_USE_HTTPS": "1"},
        {"AWS_ENDPOINT_URL_S3": "http://{}", "S3_ENDPOINT": "127.0.0.1:9"},
        {"S3_ENDPOINT": "http://{}", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "True"},
        {"TENSORQUAY_FS_S3_OPTIONS": '{{"endpoint_url": "http://{}"}}', "S3_ENDPOINT": "[::1]:9"},
    ],
)
def test_the_endpoint_can_be_given_in_each_way(s3_server, s3_url, monkeypatch, variables):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(s3_server.endpoint.removeprefix("http://")))
    locate(f"{s3_url}/file").write(b"x")
    assert gfile.listdir(s3_url) == ["file"]


@pytest.mark.parametrize("source", ["AWS_DEFAULT_REGION", "S3_REGION", "AWS_REGION", "option"])
def test_requests_are_signed_for_the_region(s3_url, s3_proxy, monkeypatch, source):
    if source == "option":
        monkeypatch.setenv("AWS_REGION", "us-west-1")
        set_options(monkeypatch, "s3", region="eu-west-3")
    else:
        monkeypatch.setenv(source, "eu-west-3")
    locate(f"{s3_url}/file").write(b"x")
    gfile.stat(f"{s3_url}/file")
    put, head = s3_proxy.requests
    assert "/eu-west-3/" in put.query["X-Amz-Credential"]
    assert "/eu-west-3/" in head.headers["authorization"]


def test_contents_go_to_the_regions_own_host(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # Signing sends nothing.
    wanted = {"ClientMethod": "get_object", "Params": {"Bucket": "bucket", "Key": "key"}}
    url = Session(Settings(), "eu-south-2").call("generate_presigned_url", wanted)
    assert url.startswith("https://bucket.s3.eu-south-2.amazonaws.com/key?")


def test_the_chunk_variables_size_the_requests(s3_url, s3_proxy, monkeypatch):
    def requests_to(action, method, of):
        s3_proxy.requests.clear()
        action()
        return sorted(of(request) for request in s3_proxy.requests if request.method == method)

    def download():
        with locate(f"{s3_url}/file").open() as file:
            file.read_into(0, memoryview(bytearray(file.size)))

    monkeypatch.setenv("S3_MULTI_PART_UPLOAD_CHUNK_SIZE", str(7 * MIB))
    monkeypatch.setenv("S3_MULTI_PART_DOWNLOAD_CHUNK_SIZE", str(6 * MIB))
    sizes = requests_to(lambda: locate(f"{s3_url}/file").write(LARGE), "PUT", lambda r: r.size)
    assert sizes == [4 * MIB, 7 * MIB]
    assert requests_to(
        lambda: gfile.copy(f"{s3_url}/file", f"{s3_url}/copy"),
        "PUT",
        lambda r: r.headers["x-amz-copy-source-range"],
    ) == [f"bytes=0-{7 * MIB - 1}", f"bytes={7 * MIB}-{11 * MIB - 1}"]
    ranges = requests_to(download, "GET", lambda r: r.headers["range"])
    assert ranges == [f"bytes=0-{6 * MIB - 1}", f"bytes={6 * MIB}-{11 * MIB - 1}"]
    monkeypatch.setenv("S3_DISABLE_MULTI_PART_DOWNLOAD", "1")
    assert requests_to(download, "GET", lambda r: r.headers["range"]) == [f"bytes=0-{11 * MIB - 1}"]


def test_a_chunk_size_below_the_minimum_is_raised_to_it(s3_url, monkeypatch):
    monkeypatch.setenv("S3_MULTI_PART_UPLOAD_CHUNK_SIZE", "1024")
    locate(f"{s3_url}/file").write(LARGE)
    assert read(f"{s3_url}/file") == LARGE


def test_the_pool_size_and_the_connect_timeout_are_read(monkeypatch):
    monkeypatch.setenv("S3_EXECUTOR_POOL_SIZE", "3")
    monkeypatch.setenv("S3_CONNECT_TIMEOUT_MSEC", "1500")
    backend = S3Backend()
    assert (backend.limits.concurrency, backend.settings.connect_timeout) == (3, 1.5)
    assert S3Backend(concurrency=5).limits.concurrency == 5


@pytest.mark.parametrize("use", [gfile.listdir, lambda url: read(f"{url}/file")])
def test_the_request_timeout_ends_a_silence(s3_url, s3_proxy, monkeypatch, no_retries, use):
    monkeypatch.setenv("S3_REQUEST_TIMEOUT_MSEC", "200")
    s3_proxy.inject(stall)
    with pytest.raises(errors.DeadlineExceededError, match=s3_proxy.address):
        use(s3_url)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"secret_key": "hunter2"}, "unknown S3 options: secret_key. There are: endpoint_url"),
        ({"anonymous": "hunter2"}, "anonymous must be true or false"),
        ({"concurrency": True}, "concurrency must be a positive whole number"),
        ({"timeout": -1}, "timeout must be a positive number"),
        ({"profile": 5}, "profile must be text"),
        ({"secret": "hunter2"}, "key and secret go together"),
        ({"key": "a", "secret": "b", "token": "hunter2\nx: y"}, "token must be one line"),
        ({"endpoint_url": "https://me:hunter2@host"}, "endpoint must look like"),
        ({"region": "us east"}, "not the name of a region"),
        ({"verify": "/no/such/file"}, "no certificates at"),
    ],
)
def test_a_bad_option_is_named_and_no_secret_is_quoted(options, complaint):
    with raises_without("hunter2", errors.InvalidArgumentError, complaint):
        S3Backend(**options)


@pytest.mark.parametrize("name", ["S3_USE_HTTPS", "S3_VERIFY_SSL", "S3_EXECUTOR_POOL_SIZE"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "several")
    with pytest.raises(errors.InvalidArgumentError, match=name):
        S3Backend()
