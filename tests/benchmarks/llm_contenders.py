"""One agent loop in one framework: a scripted model asks for a tool at every step, and each result is 1 KB.

    python -P llm_contenders.py NAME STEPS FOLDER

Prints the seconds that the loop took after a warm-up, and what it stored, as JSON. llm.py starts this.
"""

import asyncio
import json
import os
import random
import sys
import time
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

WARM_UP_STEPS = 5
fetched = []


def fetch(page: int) -> str:
    """Returns one page."""
    fetched.append(page)
    return random.Random(page).randbytes(512).hex()


@contextmanager
def bide(path, steps):
    from bide.agents import LlmAgent, ToolCall
    from bide.agents.testing import ScriptedModel
    from bide.engine import Engine

    model = ScriptedModel(lambda _: ToolCall("fetch", {"page": len(fetched)}) if len(fetched) < steps else "done")
    agent = LlmAgent("reader", model, tools=[fetch], max_llm_calls=steps + 1)
    with Engine(path, [agent]) as engine:
        # With a key, so that the conversation is stored for a next turn, as the others store it.
        yield lambda: engine.submit(agent, "go", key="user").result()


def create_agent(model, saver):
    from langchain import agents

    return agents.create_agent(model, [fetch], checkpointer=saver)


def create_react_agent(model, saver):
    from langgraph import prebuilt

    return prebuilt.create_react_agent(model, [fetch], checkpointer=saver)


def bare_graph(model, saver):
    """No agent: two nodes, which pass over LangChain's model layer too."""
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    graph = StateGraph(MessagesState).add_node("model", lambda _: {"messages": [model.reply()]})
    graph.add_node("tools", ToolNode([fetch])).add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile(saver)


@contextmanager
def langgraph(build, path, steps):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.checkpoint.sqlite import SqliteSaver

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, *_, **__):
            return self

        def reply(self):
            call = {"name": "fetch", "args": {"page": len(fetched)}, "id": f"call{len(fetched)}"}
            return AIMessage("", tool_calls=[call]) if len(fetched) < steps else AIMessage("done")

        def _generate(self, *_, **__):
            return ChatResult(generations=[ChatGeneration(message=self.reply())])

    config = {"configurable": {"thread_id": "user"}, "recursion_limit": 2 * steps + 10}
    with SqliteSaver.from_conn_string(str(path)) as saver:
        agent = build(Scripted(), saver)
        yield lambda: agent.invoke({"messages": ["go"]}, config, durability="sync")["messages"][-1].content


@contextmanager
def google_adk(path, steps):
    from google.adk.agents import LlmAgent, RunConfig
    from google.adk.models import BaseLlm, LlmResponse
    from google.adk.runners import Runner
    from google.adk.sessions.sqlite_session_service import SqliteSessionService
    from google.genai.types import Content, Part

    class Scripted(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            call = Part.from_function_call(name="fetch", args={"page": len(fetched)})
            yield LlmResponse(
                content=Content(role="model", parts=[call if len(fetched) < steps else Part(text="done")])
            )

    sessions = SqliteSessionService(str(path))
    agent = LlmAgent(name="reader", model=Scripted(model="scripted"), tools=[fetch])
    runner = Runner(app_name="bench", agent=agent, session_service=sessions)

    async def turn():
        session = await sessions.create_session(app_name="bench", user_id="user")
        prompt, config = Content(role="user", parts=[Part(text="go")]), RunConfig(max_llm_calls=steps + 1)
        events = runner.run_async(user_id="user", session_id=session.id, new_message=prompt, run_config=config)
        return [event async for event in events][-1].content.parts[0].text

    yield lambda: asyncio.run(turn())


# A name starts with its package's.
CONTENDERS = {
    "bide": bide,
    **{f"langgraph {way.__name__}": partial(langgraph, way) for way in (create_agent, create_react_agent, bare_graph)},
    "google-adk": google_adk,
}


def measure(name, steps, folder):
    folder.mkdir()
    fetched.clear()
    with CONTENDERS[name](folder / "store.db", steps) as turn:
        began = time.perf_counter()
        answer = turn()
        seconds = time.perf_counter() - began
    assert (answer, fetched) == ("done", list(range(steps))), (answer, len(fetched))
    return {
        "seconds": seconds,
        "bytes": sum(file.stat().st_size for file in folder.iterdir()),
        "version": version(name.split()[0]),
    }


if __name__ == "__main__":
    # The user's own settings could turn tracing on.
    for variable in [each for each in os.environ if each.startswith(("LANGCHAIN_", "LANGSMITH_", "OTEL_"))]:
        del os.environ[variable]
    name, steps, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    measure(name, WARM_UP_STEPS, folder / "warm-up")
    print(json.dumps(measure(name, steps, folder / "timed")))
