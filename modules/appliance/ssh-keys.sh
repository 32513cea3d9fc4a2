# shellcheck shell=bash
# ssh-keys.sh FOLDER OUT: writes the public keys in FOLDER's authorized_keys to OUT.

# Prints a file as Notepad or PowerShell may have saved it, in UTF-8 without its BOM and CRs.
plain() {
  case $(od -An -tx1 -N2 "$1") in
  ' ff fe' | ' fe ff') iconv -f UTF-16 -t UTF-8 "$1" ;;
  *) cat "$1" ;;
  esac | LC_ALL=C sed -e '1s/^\xEF\xBB\xBF//' -e 's/\r$//' -e 's/\r/\n/g'
}

# Notepad adds .txt, and Explorer hides it.
for file in "$1"/authorized_keys{,.txt}; do
  [[ -f $file ]] || continue
  number=0
  while read -r line || [[ $line ]]; do
    number=$((number + 1))
    [[ $line && $line != '#'* ]] || continue
    if ssh-keygen -l -f - <<<"$line" &>/dev/null; then
      printf '%s\n' "$line"
    else
      # The line is not shown, since it may be part of a private key.
      echo "$file:$number: skipped, since it is not an OpenSSH public key like 'ssh-ed25519 AAAA...'" >&2
    fi
  done < <(plain "$file")
done >"$2.new"
mv "$2.new" "$2"
