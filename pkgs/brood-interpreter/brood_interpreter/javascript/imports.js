// A cell is a script of the inspector's, in which `import` does not work. Each use becomes a call of the kernel's own.
//
// The same words in a string or a comment must stay. V8 tells the two apart: only in code does nonsense fail to compile.
'use strict'

const vm = require('node:vm')

const IMPORTER = '__broodImport'
const NONSENSE = ')(]'
const DECLARATION =
  /(?<=^|;)[ \t]*import\s*(?:(?<bindings>[\w$*{][\w$*{},\s]{0,4096}?)\s*\bfrom\s*)?(?<name>"[^"\n]*"|'[^'\n]*')/gm
const CALL = /(?<![\w$.#])import(?=\s*\()/g

function compiles(code) {
  try {
    new vm.Script(`(async () => {\n${code}\n})`)
    return true
  } catch {
    return false
  }
}

function toCalls({ bindings = '', name }) {
  const module = `await ${IMPORTER}(${name})`
  const first = /^[\w$]+/.exec(bindings)?.[0]
  const whole = /\*\s*as\s+([\w$]+)/.exec(bindings)?.[1]
  const named = /\{[^]*\}/.exec(bindings)?.[0].replace(/\s+as\s+/g, ': ').replace(/\s+/g, ' ')
  const patterns = [first && `{ default: ${first} }`, whole, named].filter(Boolean)
  if (patterns.length === 0) {
    return `void (${module});`
  }
  return patterns.map(pattern => `const ${pattern} = ${module};`).join(' ')
}

function rewriteDeclarations(code) {
  return code.replace(DECLARATION, (declaration, _bindings, _name, offset, _code, parts) => {
    const trial = code.replace(DECLARATION, (_other, _bindings, _name, at) => (at === offset ? NONSENSE : ';'))
    if (compiles(trial)) {
      return declaration
    }
    // Later lines keep their numbers in tracebacks.
    return toCalls(parts) + declaration.replace(/[^\n]/g, '')
  })
}

function rewriteCalls(code) {
  return code.replace(CALL, (word, offset) => {
    const withInstead = text => code.slice(0, offset) + text + code.slice(offset + word.length)
    // A method can be named `import` too, but an expression does not fit in its place.
    const isCall = !compiles(withInstead(NONSENSE)) && compiles(withInstead('this.call'))
    return isCall ? IMPORTER : word
  })
}

function rewriteImports(code) {
  return rewriteCalls(rewriteDeclarations(code))
}

module.exports = { rewriteImports, IMPORTER }
