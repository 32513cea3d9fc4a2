import assert from 'node:assert/strict'
import { test } from 'node:test'
import { Sandbox } from '@e2b/code-interpreter'

test('cells keep state, stream, give results, fail and time out', async (t) => {
  const sandbox = await Sandbox.create({ envs: { GIVEN: '20' } })
  t.after(() => sandbox.kill())
  const lines = []
  await sandbox.runCode('import os; x = int(os.environ["GIVEN"]); print(x)', { onStdout: (it) => lines.push(it.line) })
  assert.deepEqual(lines, ['20\n'])
  await assert.rejects(sandbox.runCode('while True: pass', { timeoutMs: 2000 }), { name: 'TimeoutError' })

  const { results } = await sandbox.runCode('{"sum": x + 22, "none": float("nan")}')
  assert.deepEqual(results[0].json, { sum: 42, none: null })

  const context = await sandbox.createCodeContext({ language: 'bash', cwd: '/tmp' })
  const { logs, error } = await sandbox.runCode('pwd; false', { context })
  assert.deepEqual([logs.stdout, error.value], [['/tmp\n'], '1'])
  await sandbox.removeCodeContext(context)
  await assert.rejects(sandbox.runCode('', { language: 'r' }), /'r' is not supported/)
})
