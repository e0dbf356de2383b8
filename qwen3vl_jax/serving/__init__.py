"""The engine behind OpenAI's HTTP API. `server.run` starts it; docs/serving.md lists the fields and limits."""
