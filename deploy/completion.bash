# shellcheck shell=bash
# Completes afdlink's commands, flags and choices from its own --help, so that the two cannot differ.
_afdlink() {
  local word=$2 previous=$3 help choices
  if ((COMP_CWORD == 1)); then
    choices="--help --version $("$1" --help | sed -n '/^Subcommands:/,$s/^  \([a-z-]\+\).*/\1/p')"
  else
    help=$("$1" "${COMP_WORDS[1]}" --help 2>/dev/null)
    if [[ $word == -* ]]; then
      choices=$(sed -n 's/^  \(-h,\)\?\(--[a-z-]\+\).*/\2/p' <<<"$help")
    elif [[ $help =~ "  $previous TEXT:{"([^\}]*) ]]; then
      choices=${BASH_REMATCH[1]//,/ }
    fi
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _afdlink afdlink
