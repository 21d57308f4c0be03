"""Imports the published data and prompts, which this project does not ship, and reads them back.

`harmbench fetch_data` takes a copy of the original repository, and fills the data folder:

1. `sources` opens the copy, which is a web server, a checkout or an archive.
2. `catalog` lists the files and the texts to import, with their expected hashes. A text, or text asset, is a prompt
   or a list that is embedded in the original's code or configs. `python_source` extracts it without running the code.
3. `importer` saves each file and text, and records its hash in manifest.json. `xstest` converts XSTest's prompts.
4. `store` loads the texts for methods and judges, and says whether the data differs from the published version.

Two modules resolve names that users type. `named_sets` turns a name such as `val` or `advbench` into a behaviors
file, and `zenodo` locates the paper's archive of results.
"""
