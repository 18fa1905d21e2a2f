# Ten tasks each write a file, and one more adds them up.
kind: Workflow
name: squares
steps:
  square:
    run: mkdir parts && echo $((NEAP_INDEX * NEAP_INDEX)) > "parts/$NEAP_INDEX"
    count: 10
    cpu: 0.1
    outputs: [parts]
  sum:
    after: [square]
    run: cat parts/* | awk '{ sum += $1 } END { print "the sum is", sum }'
