collect_ignore = ["corpus"]  # test_corpus.py runs it
