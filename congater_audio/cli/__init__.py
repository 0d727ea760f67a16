"""Arguments in, tables out. Each command imports its workflow when it runs, so that --help is quick."""
