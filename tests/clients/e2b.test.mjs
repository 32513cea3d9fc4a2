import assert from 'node:assert/strict'
import { writeFileSync } from 'node:fs'
import { test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'
import * as e2b from 'e2b'

const { Sandbox, Template } = e2b
const byDomain = 'E2B_DOMAIN' in process.env

async function create(t, options) {
  const sandbox = await Sandbox.create(options)
  t.after(() => sandbox.kill())
  return sandbox
}

async function until(condition) {
  while (!(await condition())) await sleep(200)
}

test('a sandbox is created, listed, measured, paused, forked, saved and killed', async (t) => {
  const metadata = { 'a b': 'x=&é' }
  const sandbox = await create(t, { metadata, envs: { WHO: 'world' }, timeoutMs: 600_000 })
  const other = await create(t, { allowInternetAccess: false })
  const info = await sandbox.getInfo()
  assert.deepEqual([info.templateId, info.state, info.metadata], ['base', 'running', metadata])
  await sandbox.setTimeout(900_000)
  assert.ok((await sandbox.getInfo()).endAt > info.endAt)
  assert.ok((await sandbox.getMetrics())[0].memTotal > 200 << 20)
  await assert.rejects(other.commands.run('curl -s 203.0.113.2'), e2b.CommandExitError)
  await other.updateNetwork({ allowOut: ['203.0.113.2'], denyOut: [e2b.ALL_TRAFFIC] })
  assert.equal((await other.commands.run('curl -s 203.0.113.2')).stdout, '203.0.113.2\n')

  const ids = async (paginator) => (await paginator.nextItems()).map((it) => it.sandboxId)
  const pages = Sandbox.list({ limit: 1 })
  assert.deepEqual([await ids(pages), await ids(pages), pages.hasNext], [[other.sandboxId], [sandbox.sandboxId], false])
  await sandbox.files.write('note', 'kept')
  assert.deepEqual([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false])
  assert.deepEqual(await ids(Sandbox.list({ query: { metadata, state: ['paused', 'running'] } })), [sandbox.sandboxId])

  const [child] = await (await Sandbox.connect(sandbox.sandboxId)).fork()
  assert.equal((await child.commands.run('echo $WHO $(cat note)')).stdout, 'world kept\n')
  const { snapshotId } = await child.createSnapshot()
  assert.equal(await (await create(t, { template: snapshotId })).files.read('note'), 'kept')
  assert.ok(await Sandbox.deleteSnapshot(snapshotId))
  await child.kill()
  await assert.rejects(Sandbox.connect(child.sandboxId), e2b.SandboxNotFoundError)
})

test('commands run, take input, and fail with the right types', async (t) => {
  const sandbox = await create(t)
  const { commands, pty } = sandbox
  await assert.rejects(commands.run('echo no >&2; exit 3'), { name: 'CommandExitError', exitCode: 3, stderr: 'no\n' })
  await assert.rejects(commands.run('sleep 1000', { timeoutMs: 3000 }), e2b.TimeoutError)
  await until(async () => (await commands.list()).length === 0)

  const cat = await commands.run('cat', { background: true, stdin: true, timeoutMs: 0 })
  await cat.disconnect()
  const again = await commands.connect(cat.pid)
  await commands.sendStdin(cat.pid, 'é\n')
  await commands.closeStdin(cat.pid)
  assert.equal((await again.wait()).stdout, 'é\n')
  const sleeper = await commands.run('sleep 1000', { background: true })
  assert.ok(await sleeper.kill())
  await assert.rejects(sleeper.wait(), e2b.CommandExitError)

  let screen = ''
  const terminal = await pty.create({ cols: 80, rows: 24, timeoutMs: 0, onData: (it) => (screen += Buffer.from(it)) })
  await pty.resize(terminal.pid, { cols: 100, rows: 30 })
  await pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(screen, /30 100\r\n/)

  await assert.rejects(commands.run('echo; sleep 1000', { onStdout: () => sandbox.kill() }), e2b.TimeoutError)
})

test('files are written, watched, listed and signed for', async (t) => {
  const sandbox = await create(t)
  const { files } = sandbox
  assert.ok(await files.makeDir('w'))
  const seen = []
  const metadata = { author: 'Ann' }
  const watch = await files.watchDir('w', (it) => seen.push(it), { timeoutMs: 0, includeEntry: true })
  await files.write([{ path: 'w/é b', data: new Uint8Array([0, 255]).buffer }, { path: 'w/empty', data: '' }], { metadata })
  await until(() => seen.length >= 6)
  const ofNewFile = (name) => ['create', 'chmod', 'write'].map((type) => [type, name, metadata])
  assert.deepEqual(seen.map((it) => [it.type, it.name, it.entry.metadata]), ['é b', 'empty'].flatMap(ofNewFile))
  await watch.stop()
  assert.deepEqual([...(await files.read('w/é b', { format: 'bytes' }))], [0, 255])
  assert.equal(await files.read('w/empty'), '')
  await files.write('w/packed', 'x'.repeat(1 << 20), { gzip: true })
  const listed = (await files.list('w')).map((it) => `${it.name} ${it.type} ${it.size} ${it.owner}`)
  assert.deepEqual(listed, ['empty file 0 user', 'packed file 1048576 user', 'é b file 2 user'])
  await assert.rejects(files.read('absent'), e2b.FileNotFoundError)

  const body = new FormData()
  body.append('file', new Blob(['sent']))
  assert.equal((await fetch(await sandbox.uploadUrl('w/up'), { method: 'POST', body })).status, 200)
  const download = await fetch(await sandbox.downloadUrl('w/up', { useSignatureExpiration: 600 }))
  assert.deepEqual([await download.text(), download.headers.get('access-control-allow-origin')], ['sent', '*'])
  const preflight = { method: 'OPTIONS', headers: { 'access-control-request-headers': 'content-type' } }
  const { headers } = await fetch(await sandbox.uploadUrl('w/up'), preflight)
  assert.equal(headers.get('access-control-allow-headers'), 'content-type')
})

test('a key over its quota is told so as a rate limit', async (t) => {
  const request = { name: `js-${process.pid}`, quotas: { sandboxes: 1 } }
  const headers = { 'X-API-Key': process.env.BROOD_TEST_ADMIN_KEY }
  const made = await fetch(`${process.env.BROOD_TEST_URL}/v1/keys`, { method: 'POST', headers, body: JSON.stringify(request) })
  const apiKey = (await made.json()).secret
  await create(t, { apiKey })
  await assert.rejects(Sandbox.create({ apiKey }), e2b.RateLimitError)
})

test('a template is built, and its server answers at its host name', { skip: !byDomain }, async (t) => {
  writeFileSync('index.html', 'from JavaScript')
  const template = Template({ fileContextPath: '.' })
    .fromImage('tiny')
    .copy('index.html', 'index.html')
    .setStartCmd('httpd -f -p 8000', e2b.waitForPort(8000))
  const { templateId } = await Template.build(template, 'js', { cpuCount: 1, memoryMB: 128 })
  const sandbox = await create(t, { template: templateId })
  assert.equal(await (await fetch(`https://${sandbox.getHost(8000)}`)).text(), 'from JavaScript')
  await Template.assignTags('js', 'v1')
  await Template.removeTags('js', 'v2')
  assert.deepEqual((await Template.getTags('js')).map((each) => each.tag), ['default', 'v1'])
})

test('a volume is written, listed, read and destroyed', { skip: !byDomain }, async () => {
  const volume = await e2b.Volume.create('js')
  await volume.makeDir('/a')
  assert.equal((await volume.writeFile('/a/b', 'text', { mode: 0o600 })).mode, 0o600)
  assert.deepEqual((await volume.list('/a')).map((each) => each.path), ['/a/b'])
  assert.deepEqual([await volume.readFile('/a/b'), await volume.exists('/c')], ['text', false])
  await assert.rejects(volume.writeFile('/a/b', 'other'), /exists/)
  assert.equal(await e2b.Volume.destroy(volume.volumeId), true)
})
