from mock_hub import hub  # noqa: F401
