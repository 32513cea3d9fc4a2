"""What smolagents does with its E2B executor on an agent's behalf."""

from smolagents import AgentError, AgentLogger, E2BExecutor, FinalAnswerTool, LogLevel

executor = E2BExecutor(additional_imports=[], logger=AgentLogger(LogLevel.INFO))
# This runs `!pip install numpy pillow`, which must find both installed, since the sandbox reaches no index.
executor.send_tools({"final_answer": FinalAnswerTool()})
executor.send_variables({"numbers": [6, 7]})

step = executor("import numpy\nproduct = int(numpy.prod(numbers))\nprint('working')\nproduct")
assert (step.output, step.logs, step.is_final_answer) == ("42", "working\n", False), step

try:
    executor("1 / 0")
except AgentError as error:
    assert "ZeroDivisionError" in str(error)
else:
    raise AssertionError("the error was not reported")

answer = executor("final_answer({'product': product})")
assert (answer.output, answer.is_final_answer) == ({"product": 42}, True), answer
executor.cleanup()
