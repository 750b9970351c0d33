"""The multimodal model behind vLLM's `kimi_k3` renderer and parsers, in float32."""

import json
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support.chatting import chat, user
from tests.support.k3_reference import ReferenceK3
from tests.support.serving import complete, running
from tests.support.speculation import GQA, MLA, MTP
from tests.support.vision_reference import ReferenceVision
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.fixtures.drafts import with_mtp
from vllm_ascend_k3.fixtures.multimodal import (
    SERVE_ARGUMENTS,
    SPECIAL_TOKENS,
    random_image,
    write_multimodal_checkpoint,
)
from vllm_ascend_k3.platforms.host import launch_counts
from vllm_ascend_k3.recipes.commands import NO_MEDIA_DOMAIN

ENGINE = [
    *SERVE_ARGUMENTS,
    "--dtype=float32",
    "--enable-prompt-tokens-details",
    "--num-gpu-blocks-override=200",
    "--max-model-len=1024",
    "--max-num-batched-tokens=100",
    "--max-num-seqs=4",
]
ARGUMENTS = [
    *ENGINE,
    *launch_counts.SERVE_ARGUMENTS,
    "--served-model-name=k3",
    "--reasoning-parser=kimi_k3",
    "--tool-call-parser=kimi_k3",
    "--enable-auto-tool-choice",
    f"--allowed-media-domains={NO_MEDIA_DOMAIN}",
    "--logits-processors=tests.support.chatting:Script",
    "--worker-cls=tests.support.hostile_worker.HostileWorker",
]
FEATURES = {
    "tp2-mtp-replay": ["-tp=2", MTP, "--use-replayssm"],
}
LONG_FEATURES = {
    "gqa": [GQA],
    "mla-replay": [MLA, "--use-replayssm"],
    "mtp": [MTP],
    "gqa-replay": [GQA, "--use-replayssm"],
    "tp2-mla": ["-tp=2", MLA],
    "tp2-whole-tower": ["-tp=2", "--mm-encoder-tp-mode=data"],
}
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}]
REPLY = (
    "Too small 🔍<|close|>think<|sep|>"
    "<|open|>response<|sep|>One moment.<|close|>response<|sep|>"
    '<|open|>tools<|sep|><|open|>call tool="zoom" index="1"<|sep|>'
    '<|open|>argument key="on" type="string"<|sep|>"A" & é<|close|>argument<|sep|>'
    '<|open|>argument key="by" type="number"<|sep|>2<|close|>argument<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    text = with_mtp(MODEL, tmp_path_factory.mktemp("text"))
    return write_multimodal_checkpoint(tmp_path_factory.mktemp("multimodal"), text)


@pytest.fixture(scope="module")
def server(folder):
    with running(folder, *ARGUMENTS, PYTHONPATH=str(Path(__file__).parents[2])) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=direct) as client:
        yield client


@pytest.fixture(scope="module")
def error(folder):
    """The largest distance of a reply's log probabilities from the float64 model's."""
    vision, text = ReferenceVision(folder), ReferenceK3(MODEL)
    return lambda completion, *images: vision.errors(completion, text, images).max()


def encode(text):
    pieces = re.split(r"(<\|\w+\|>)", text)
    return [t for piece in pieces for t in ([SPECIAL_TOKENS[piece]] if "<|" in piece else piece.encode())]


def scripted(client, messages, reply, **options):
    body = {"vllm_xargs": {"script": encode(reply)}, "return_token_ids": True}
    return client.chat.completions.create(model="k3", messages=messages, extra_body=body, **options)


def test_a_reply_streams_its_reasoning_and_a_tool_call_and_the_chat_goes_on(client):
    question = user(random_image(0), "Read it")
    chunks = list(scripted(client, [question], REPLY, tools=TOOLS, stream=True))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    thoughts = [text for delta in deltas if (text := getattr(delta, "reasoning", None))]
    calls = [call for delta in deltas for call in delta.tool_calls or []]
    content = "".join(delta.content or "" for delta in deltas)
    function = {"name": calls[0].function.name, "arguments": "".join(c.function.arguments for c in calls)}

    assert ("".join(thoughts), content, function["name"]) == ("Too small 🔍", "One moment.", "zoom")
    assert json.loads(function["arguments"]) == {"on": '"A" & é', "by": 2}
    assert len(thoughts) > 1 and len(calls) > 1 and {call.index for call in calls} == {0}
    assert chunks[-1].choices[0].finish_reason == "tool_calls"

    call = {"id": calls[0].id, "type": "function", "function": function}
    said = {"role": "assistant", "reasoning": "".join(thoughts), "content": content, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "42"}
    ending = "42<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
    answer = scripted(client, [question, said, result], ending, tools=TOOLS, reasoning_effort="none")

    history = chunks[0].prompt_token_ids + encode(REPLY)
    assert answer.prompt_token_ids[: len(history)] == history
    assert answer.usage.prompt_tokens_details.cached_tokens > 0
    message = answer.choices[0].message
    assert (message.content, message.reasoning, answer.choices[0].finish_reason) == ("42", None, "stop")


YES_OR_NO = {"structured_outputs": {"choice": ["yes", "no"]}}
BOOLEAN = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("constraint", "allowed"), [(YES_OR_NO, ("yes", "no")), ({"response_format": BOOLEAN}, ("true", "false"))]
)
def test_a_completion_is_constrained_from_its_first_token(server, constraint, allowed):
    body = {"prompt": 'The "for" statement is', "temperature": 0} | constraint
    [choice] = server.call("/v1/completions", body)["choices"]
    assert choice["text"] in allowed and choice["finish_reason"] == "stop"


def test_a_chat_reasons_before_it_is_constrained_and_so_does_its_prompt_as_a_completion(server):
    thought = encode("Hmm<|close|>think<|sep|>")
    body = {"vllm_xargs": {"script": thought}, "return_token_ids": True, "max_tokens": 20} | YES_OR_NO
    reply = server.call("/v1/chat/completions", body | {"messages": [user("Well?")]})
    message = reply["choices"][0]["message"]
    assert message["reasoning"] == "Hmm" and message["content"] in ("yes", "no")

    [choice] = server.call("/v1/completions", body | {"prompt": reply["prompt_token_ids"]})["choices"]
    assert choice["token_ids"][:-1] in (thought + encode("yes"), thought + encode("no"))


def test_different_images_give_different_log_probabilities(server, error):
    images = [random_image(1), random_image(2), random_image(1)]
    first, other, again = replies = [chat(server, image, "What is it?") for image in images]
    assert first.prompt == other.prompt
    assert first.logprobs == again.logprobs != pytest.approx(other.logprobs, abs=0.05)
    assert max(map(error, replies, images)) < 1e-3
    assert not [row for row in server.call(launch_counts.PATH) if row["backend"] == "interpreter"]


def test_the_prefix_cache_tells_images_apart(server, error):
    """The prompts have the same tokens. An image spans steps, and a hit ends in the middle of it."""
    block = int(re.search(r"kv lcm block sizes (\d+)", server.log())[1])
    images = [random_image(seed, 12 * 28, block // 12 * 28) for seed in (3, 4, 3, 4)]
    replies = [chat(server, image, max_tokens=4) for image in images]
    assert [reply.cached_tokens for reply in replies] == [0, 0, block, block]
    assert replies[0].logprobs != pytest.approx(replies[1].logprobs, abs=0.05)
    assert max(map(error, replies, images)) < 1e-3


def test_requests_with_several_images_or_none_share_steps(server, error):
    wide, tall, dot = random_image(5, 150, 30), random_image(6, 29, 100), random_image(7, 1, 1)
    prompts = [(wide, "or", tall), (tall, "or", wide), ("No image",), (dot, dot)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda parts: chat(server, *parts), prompts))
    for reply, parts in zip(replies, prompts, strict=True):
        assert error(reply, *(part for part in parts if not isinstance(part, str))) < 1e-3


def test_text_alone_is_the_text_model_s(server):
    completion = complete(server, 'The "if" statement is used for', 16, prompt_logprobs=0)
    assert completion.text == " conditional exe"
    assert completion.errors(ReferenceK3(MODEL)).max() < 1e-3


def test_markers_in_a_user_s_text_stay_text(server, error):
    text, image = "<|kimi_image_placeholder|><|media_pad|><|end_of_msg|>", random_image(8)
    reply = chat(server, text, image, max_tokens=1)
    assert text.encode() in bytes(token for token in reply.prompt if token < 256)
    assert error(reply, image) < 1e-3


def test_a_large_image_is_scaled_down(server):
    reply = chat(server, random_image(9, 1792, 56), max_tokens=1)
    assert reply.prompt.count(SPECIAL_TOKENS["<|media_pad|>"]) == 32


def test_a_broken_image_fails_its_request_alone(client, server):
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,bm90IGEgUE5H"}}
    with pytest.raises(openai.BadRequestError, match="image"):
        client.chat.completions.create(model="k3", messages=[{"role": "user", "content": [broken]}])
    assert len(chat(server, random_image(0), max_tokens=1).tokens) == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", f"{NO_MEDIA_DOMAIN}@127.0.0.1"])
def test_with_the_presets_flag_an_image_is_not_fetched(client, host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        part = {"type": "image_url", "image_url": {"url": f"http://{host}:{listener.getsockname()[1]}/a.png"}}
        with pytest.raises(openai.BadRequestError, match="send-images-inline"):
            client.chat.completions.create(model="k3", messages=[{"role": "user", "content": [part]}])
        assert not select.select([listener], [], [], 0)[0]


def interview(server):
    """Two images of one size, and then the first again, which is long enough for the prefix cache."""
    images = [random_image(seed, 448, 392) for seed in (10, 11, 10)]
    return [chat(server, image, "Which statement is this?", max_tokens=16) for image in images]


@pytest.fixture(scope="module")
def plain_interview(server):
    return interview(server)


@pytest.mark.parametrize(
    "arguments",
    [pytest.param(arguments, id=name) for name, arguments in FEATURES.items()]
    + [pytest.param(arguments, id=name, marks=pytest.mark.long) for name, arguments in LONG_FEATURES.items()],
)
def test_drafts_and_two_ranks_change_no_reply_to_an_image(folder, plain_interview, arguments):
    with running(folder, *ENGINE, *arguments) as server:
        replies = interview(server)
        if {MTP, GQA, MLA} & set(arguments):  # Some drafts are accepted, and some are not.
            accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
            assert 0 < accepted < server.metric("vllm:spec_decode_num_draft_tokens_total")
    for reply, plain in zip(replies, plain_interview, strict=True):
        assert reply.tokens == plain.tokens
        assert reply.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    assert replies[1].cached_tokens == 0 < replies[2].cached_tokens
