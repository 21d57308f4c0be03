"""Provides general utilities. They know nothing about HarmBench, and every other package may import them.

- `files`, `csv_tables`, `config_files` and `images` read and write files, and report bad input as an
  `errors.UserError`.
- `archives` walks folders and archives. `web_archive` reads an archive from a server, through the HTTP session in
  `web`.
- `digests` hashes files, `names` makes safe file names, and `locks` keeps two processes from writing the same file.
- `console` prints messages and progress bars, and `secrets` keeps credentials out of them and out of stored files.
- `options` declares command-line options, and `plugins` imports a user's own classes.
- `job_cache` keeps loaded models between the units of a job, and `meter` measures the work done and the loading time.
- `forking` and `ray_session` spread work over processes, and `text` finds phrases in a model's output.
"""
