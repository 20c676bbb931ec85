# shellcheck shell=bash
# Completes ddlaunch, ddsh, ddtrain and ddprepare. Their commands, options and the kinds of their
# values are read from --help. An empty answer leaves the word to bash, which completes files.

# Sets `words` to those up to the cursor, joining again what bash has split at = : and @.
_ddlaunch_split() {
  local i rest=$COMP_LINE
  for ((i = 0; i <= COMP_CWORD; i++)); do
    if [[ $i == 0 || $rest == [[:space:]]* ]]; then words+=(''); fi
    words[-1]+=${COMP_WORDS[i]}
    rest=${rest#*"${COMP_WORDS[i]}"}
  done
}

# Fills `commands`, and `values` with each option's placeholder, from the help of the command "$@".
_ddlaunch_read_help() {
  local line section option='^ +((-[[:alpha:]])( [^ ]+)?, )?(--?[[:alnum:]-]+)( ([^ ]+))?'
  values=() commands=()
  while IFS= read -r line; do
    if [[ $line != ' '* ]]; then
      section=$line
    elif [[ $section == Commands: && $line =~ ^\ +([a-z]+) ]]; then
      commands+=("${BASH_REMATCH[1]}")
    elif [[ $line =~ $option ]]; then
      values[${BASH_REMATCH[4]}]=${BASH_REMATCH[6]}
      [[ -z ${BASH_REMATCH[2]} ]] || values[${BASH_REMATCH[2]}]=${BASH_REMATCH[6]}
    fi
  done < <("$@" --help 2>/dev/null)
}

# Offers those of the arguments that start with `current`. None is expanded, as compgen -W would.
_ddlaunch_offer() {
  local word
  for word; do
    [[ $word != "$current"* ]] || COMPREPLY+=("$word")
  done
}

_ddlaunch_offer_jobs() {
  local jobs
  mapfile -t jobs < <("$program" status 2>/dev/null | awk 'NR > 1 { print $1 }')
  _ddlaunch_offer "${jobs[@]}"
}

_ddlaunch_offer_value() {
  local choices
  case $1 in
    FILE | PATH | DIR*) ;;
    [a-z]*\|*)
      IFS='|' read -ra choices <<<"$1"
      _ddlaunch_offer "${choices[@]}"
      ;;
    *) compopt +o default 2>/dev/null ;;
  esac
}

# Completes the last of the words "$@", of which the first is one of our programs.
_ddlaunch_complete() {
  local program=${1/#\~\//$HOME/} current=${!#} command='' commands may_be_command=
  local -A values
  _ddlaunch_read_help "$program"
  shift
  if (($# == 1)); then
    may_be_command=yes
  elif [[ " ${commands[*]} " == *" $1 "* ]]; then
    command=$1
    shift
    _ddlaunch_read_help "$program" "$command"
  fi

  case ${program##*/}:$command:$current in
    ddlaunch:status:-*) _ddlaunch_offer --json --watch --help; return ;;
    ddlaunch:status:* | ddlaunch:attach:* | ddlaunch:logs:* | ddlaunch:stop:*)
      compopt +o default 2>/dev/null
      _ddlaunch_offer_jobs
      return
      ;;
    ddlaunch:doctor:*) unset 'values[--watch]' ;;
    ddlaunch:*) unset 'values[--watch]' 'values[--json]' ;;
  esac

  while (($# > 1)); do
    if [[ $1 != -* ]]; then # a program to run, whose own words follow
      [[ ! $1 =~ (^|/)dd(train|prepare)$ ]] || _ddlaunch_complete "$@"
      return
    elif [[ -n ${values[${1//_/-}]-} ]]; then
      if (($# == 2)); then _ddlaunch_offer_value "${values[${1//_/-}]}"; return; fi
      shift
    fi
    shift
  done

  if [[ $current == --*=* ]]; then
    command=${current%%=*} current=${current#*=}
    _ddlaunch_offer_value "${values[${command//_/-}]-}"
  elif [[ $current == -* ]]; then
    _ddlaunch_offer "${!values[@]}"
  elif [[ ${program##*/} == ddlaunch && -z $command ]]; then
    [[ -z $may_be_command ]] || _ddlaunch_offer "${commands[@]}"
    [[ -z $current ]] || _ddlaunch_offer ddtrain ddprepare
    compopt -o filenames 2>/dev/null
    ((${#COMPREPLY[@]} == 0)) || mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -- "$current")
  elif [[ -n $may_be_command ]]; then
    _ddlaunch_offer "${commands[@]}"
  fi
}

_ddlaunch() {
  local words=()
  COMPREPLY=()
  _ddlaunch_split
  _ddlaunch_complete "${words[@]}"
}

complete -o default -F _ddlaunch ddlaunch ddsh ddtrain ddprepare
