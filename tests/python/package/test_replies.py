"""`versions_of`, on replies of the shapes that the tests with real vLLM and SGLang servers get."""

from types import SimpleNamespace

import pytest

import weightcast as wc


def spans(*labels):
    return [{"version": it, "start": 2 * at, "end": 2 * at + 2} for at, it in enumerate(labels)]


def choice(index, *labels, finish_reason="length"):
    return {"index": index, "finish_reason": finish_reason, "weight_versions": spans(*labels)}


def generated(*labels):
    return {"meta_info": {"finish_reason": {"type": "length"}, "weight_versions": spans(*labels)}}


def singles(reply):
    return {index: versions.single for index, versions in wc.versions_of(reply).items()}


@pytest.mark.parametrize(
    ("labels", "first", "last", "single"),
    [
        (["0"], 0, 0, 0),
        (["-3"], -3, -3, -3),
        (["1", "2"], 1, 2, None),
        (["1", "2", "1"], 1, 1, None),
        (["default", "4"], None, 4, None),
        (["4", "incomplete"], 4, None, None),
        *(([it], None, None, None) for it in ("default", "007", "1_0", " 1", "1.0", "")),
        ([], None, None, None),
    ],
)
def test_only_a_whole_choice_under_one_committed_version_is_single(labels, first, last, single):
    for reply in (generated(*labels), {"choices": [choice(0, *labels)]}):
        versions = wc.versions_of(reply)[0]
        assert (versions.first, versions.last, versions.single) == (first, last, single)


def test_a_request_that_was_aborted_before_its_first_token_has_no_version():
    reply = generated("5")
    reply["meta_info"]["weight_versions"][0]["end"] = 0
    assert wc.versions_of(reply) == {0: wc.Versions(())}


def test_a_request_that_sglang_aborted_before_its_dispatch_has_no_version_either():
    def replies(tokens):
        counts = {"completion_tokens": tokens, "weight_version": "5"}
        alone = {"meta_info": counts | {"finish_reason": {"type": "abort"}}}
        return (
            alone,
            [alone],
            {"choices": [{"index": 0, "finish_reason": "abort"}], "usage": counts},
        )

    for reply in replies(0):
        assert wc.versions_of(reply) == {0: wc.Versions(())}
    for reply in replies(1):
        with pytest.raises(wc.UsageError, match="has no weight versions"):
            wc.versions_of(reply)


@pytest.mark.parametrize(
    "replies",
    [
        [{"outputs": [choice(0, "1"), choice(1, "2")]}] * 2,
        [{"choices": [choice(0, finish_reason=None)]}, {"choices": [choice(0, "1")]}],
        [{"meta_info": {"finish_reason": None}}, generated("1")],
        [generated("1") | {"index": 1}, generated("2") | {"index": 0}],
    ],
)
def test_a_list_of_replies_or_chunks_is_refused(replies):
    with pytest.raises(wc.UsageError, match="call it on each"):
        wc.versions_of(replies)


def test_each_choice_has_its_own_versions():
    assert singles([generated("1"), generated("2")]) == {0: 1, 1: 2}
    assert singles(generated("1") | {"index": 3}) == {3: 1}
    assert singles({"choices": [choice(2, "1"), choice(0, "2")]}) == {2: 1, 0: 2}


def test_a_stream_names_versions_only_where_a_choice_ends():
    assert singles({"choices": [choice(0, finish_reason=None), choice(1, "2")]}) == {1: 2}
    assert singles({"choices": [], "usage": {}}) == {}
    assert singles({"meta_info": {"finish_reason": None, "weight_version": "1"}}) == {}


def test_sglangs_metadata_speaks_for_the_first_choice_alone():
    first, second = ({"index": it, "finish_reason": "stop"} for it in (0, 1))
    reply = {"choices": [first], "metadata": {"weight_versions": spans("1")}}
    assert singles(reply) == {0: 1}
    with pytest.raises(wc.UsageError, match=r"choice 1 has no weight versions.*return_meta_info"):
        wc.versions_of(reply | {"choices": [first, second]})
    assert singles(reply | {"choices": [first, second | generated("2")]}) == {0: 1, 1: 2}


def test_the_label_that_a_server_reads_at_the_end_is_not_taken_for_all_tokens():
    with pytest.raises(wc.UsageError, match=r"SGLang 1\.0 reports them"):
        wc.versions_of({"meta_info": {"finish_reason": {"type": "stop"}, "weight_version": "2"}})


@pytest.mark.parametrize(
    "reply", [None, "data: {}", {"error": "overloaded"}, SimpleNamespace(status_code=200)]
)
def test_anything_but_a_reply_is_refused(reply):
    with pytest.raises(wc.UsageError, match="parsed reply"):
        wc.versions_of(reply)
