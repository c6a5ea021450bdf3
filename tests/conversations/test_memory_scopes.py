import unicodedata

import pytest
from support import run, says

import covey
from covey import Dynamic, Group, Memory, Pipeline
from covey._threads import in_thread


@covey.agent(memory=[Memory("profile", "New.", scope="fact:customer")])
async def keeper(ctx, message):
    before = (await ctx.memory.read("profile")).content
    await ctx.memory.append("profile", message)
    return before


def test_each_value_of_a_fact_has_a_copy_and_a_run_without_it_sees_nobodys(on):
    group = on.group(Pipeline(["keeper"]), [keeper])
    visits = [("7", "c1"), ("8", "c1"), (7, "c2"), (None, "c1"), (None, "c1"), ("", None)]

    async def story():
        await in_thread(
            lambda: group.memory.write("profile", "Gold.", facts={"customer": "7"}), "seed"
        )
        facts = [{} if who is None else {"customer": who} for who, _ in visits]
        return [
            (await group.run(f"visit {n}", conversation=visits[n][1], facts=each)).output
            for n, each in enumerate(facts)
        ]

    assert on.run(group, story()) == ["Gold.", "New.", "Gold.\nvisit 0", "New.", "New.", "New."]


def test_an_operator_names_whose_copy_and_forgetting_takes_out_a_conversations_lines():
    group = Group("g", Pipeline(["keeper"]), [keeper])
    for conversation in ("c1", "c2"):
        run(group.run(conversation, conversation=conversation, facts={"customer": "7"}))
    group.forget("c1")
    assert group.memory.read("profile", facts={"customer": "7"}).content == "New.\nc2"
    assert group.memory.blocks()[0].content == "New."
    with pytest.raises(covey.UsageError, match='Give the fact "customer"'):
        group.memory.write("profile", "everyone's")
    with pytest.raises(covey.UsageError, match="at most 5,000"):
        group.memory.write("profile", "x" * 5001, facts={"customer": "7"})


NOTES = {
    "咖啡": "用户每天早上喝咖啡",
    "猫": "他养了一只猫",
    "東京はいつですか": "来週は東京へ行きます",
    "ｺｰﾋｰ": "コーヒーが好き",
    "กาแฟ": "ฉันชอบกาแฟมาก",
    "किताब": "मुझे किताब पसंद है",
    "कातिब": "वह कातिब है",
    "서울": "서울에서 살아요",
    "КОФЕ": "Он пьёт кофе утром",
    unicodedata.normalize("NFD", "Zürich"): "She moved to Zürich",
    "iPhone": "我的iPhone坏了",
}


def test_search_finds_the_best_passage_in_any_script(store):
    @covey.agent(memory=[Memory("notes", "\n\n".join(NOTES.values()), memory_type="archival")])
    async def finder(ctx, message):
        return {word: (await ctx.memory.search(word))[0].text for word in NOTES}

    assert run(Group("g", Pipeline(["finder"]), [finder], store=store).run("go")).output == NOTES


@pytest.mark.parametrize(
    ("message", "skill"),
    [
        ("我想申请退款谢谢", "退款"),
        ("パスワードを忘れました", "パスワード"),
        ("ขอคืนเงินหน่อย", "คืนเงิน"),
        ("मुझे किताब चाहिए", "किताब"),
        ("वह कातिब है", "कातिब"),
        (unicodedata.normalize("NFD", "Ein Café bitte"), "café"),
    ],
)
def test_capabilities_match_in_any_script(message, skill):
    skills = ["billing", "退款", "パスワード", "คืนเงิน", "कातिब", "किताब", "café"]
    members = [says(f"m{n}", each, capabilities=[each]) for n, each in enumerate(skills)]
    assert run(Group("g", Dynamic("capability"), members).run(message)).output == skill
