"""`truetally run`: watches a training script that has not been changed.

    boot/sitecustomize.py    gets into each Python that the command starts
    inside/                  runs there, and appends what it sees to a file of that process's own
    spool.py                 is the form of those files
    launch.py                runs the command, and gives the files' records to a `Job`
    job.py                   merges the ranks' windows, logs them and judges them

Only `inside/` needs torch.
"""
