// The kernel for JavaScript. ../protocol.py says what it reads and writes.
//
// Cells are evaluated through V8's inspector, as in a browser's console. So they can use `await` at the top level, and
// declare a name again.
'use strict'

const fs = require('node:fs')
const inspector = require('node:inspector')
const net = require('node:net')
const readline = require('node:readline')
const util = require('node:util')
const vm = require('node:vm')
const { rewriteImports, IMPORTER } = require('./imports.js')

const CELLS_FD = 3
const EVENTS_FD = 4
const GROUP = 'cell'
const HOOKS = '__broodKernel'
const MAX_JSON_BYTES = 4 << 20

const session = new inspector.Session()
const hooks = {}
let interruptCell = () => {}

function send(event) {
  fs.writeFileSync(EVENTS_FD, JSON.stringify(event) + '\n')
}

// Turns the inspector's handle back into the value. It is wrapped, so that a promise is not awaited on the way.
function fetchValue({ objectId, value, unserializableValue }) {
  let owner
  session.post('Runtime.evaluate', { expression: HOOKS, objectGroup: GROUP }, (_, answer) => (owner = answer.result))
  session.post('Runtime.callFunctionOn', {
    objectId: owner.objectId,
    functionDeclaration: 'function (value) { this.fetched = { value } }',
    arguments: [{ objectId, value, unserializableValue }],
  })
  return hooks.fetched
}

function evaluate(code) {
  return new Promise((resolve, reject) => {
    const request = { expression: `${code}\n//# sourceURL=cell`, replMode: true, awaitPromise: true, objectGroup: GROUP }
    hooks.start = () => {
      session.post('Runtime.evaluate', request, (error, answer) => (error ? reject(error) : resolve(answer)))
    }
    // A signal handler cannot run during a loop, but this option can end one.
    vm.runInThisContext(`${HOOKS}.start()`, { breakOnSigint: true })
  })
}

async function valueOf(code) {
  const { result, exceptionDetails } = await evaluate(rewriteImports(code))
  if (exceptionDetails) {
    throw fetchValue(exceptionDetails.exception).value
  }
  return fetchValue(result).value
}

function jsonOf(value) {
  if (!Array.isArray(value) && value?.constructor !== Object) {
    return undefined
  }
  try {
    const text = JSON.stringify(value)
    return text.length <= MAX_JSON_BYTES ? JSON.parse(text) : undefined
  } catch {
    // It has a circle or a BigInt, and its text has to do.
    return undefined
  }
}

function sendResult(value) {
  const text = typeof value === 'string' ? value : util.inspect(value)
  send({ type: 'result', is_main_result: true, text, json: jsonOf(value) })
}

function sendError(error) {
  if (!util.types.isNativeError(error)) {
    send({ type: 'error', name: 'Error', value: util.format('%s', error), traceback: '' })
    return
  }
  const isOurs = line => line.includes(__filename) || /^\s+at .*node:(inspector|vm|internal\/vm)/.test(line)
  const lines = String(error.stack).split('\n')
  const end = lines.findIndex(isOurs)
  const traceback = lines.slice(0, end < 0 ? undefined : end).join('\n')
  send({ type: 'error', name: String(error.name), value: String(error.message), traceback })
}

function setVariables(values) {
  for (const [name, value] of Object.entries(values)) {
    if (value === null) {
      delete process.env[name]
    } else {
      process.env[name] = value
    }
  }
}

async function run(cell) {
  setVariables(cell.changes)
  const before = Object.fromEntries(Object.keys(cell.variables).map(name => [name, process.env[name] ?? null]))
  setVariables(cell.variables)
  const interrupted = new Promise((_, reject) => {
    interruptCell = () => reject(new Error('the cell was interrupted'))
  })
  send({ type: 'started' })
  try {
    const value = await Promise.race([valueOf(cell.code), interrupted])
    if (value !== undefined) {
      sendResult(value)
    }
  } catch (error) {
    sendError(error)
  }
  setVariables(before)
  session.post('Runtime.releaseObjectGroup', { objectGroup: GROUP })
  // What the cell's last promises print belongs to it.
  await new Promise(setImmediate)
  send({ type: 'done' })
}

module.exports = async function serve(importModule) {
  Object.defineProperty(globalThis, HOOKS, { value: hooks })
  Object.defineProperty(globalThis, IMPORTER, { value: importModule })
  session.connect()
  process.on('SIGINT', () => interruptCell())
  // A failure in a timer or in a forgotten promise must not cost the context its state.
  process.on('uncaughtException', error => console.error('Uncaught', error))
  // Output has to be in its pipe before the cell is done, and Node would queue what does not fit.
  for (const stream of [process.stdout, process.stderr]) {
    stream._handle.setBlocking(true)
  }

  const input = new net.Socket({ fd: CELLS_FD, readable: true, writable: false })
  for await (const line of readline.createInterface({ input })) {
    await run(JSON.parse(line))
  }
  process.exit()
}
