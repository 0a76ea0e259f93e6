#!/bin/sh
# Outlives the launcher to stop its server and remove its temporary folders.
# Arguments: the signal that stops the server, then the folders.
# Input: the id of the process to stop, or an empty line for none, whenever that changes.
trap '' HUP INT TERM
signal=$1
shift

pid=
while read -r line; do
    pid=$line
done

# A zombie still takes signals, and in a container nobody may ever reap it.
alive() {
    [ -n "$pid" ] && kill -0 "$pid" && ! grep -qs '^State:.*Z' "/proc/$pid/status"
}

for step in "$signal" QUIT KILL; do
    alive && kill -s "$step" "$pid" && kill -s CONT "$pid"
    tries=300
    while [ "$tries" -gt 0 ] && alive; do
        sleep 0.05
        tries=$((tries - 1))
    done
done

rm -rf -- "$@"
