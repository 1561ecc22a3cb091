"""The tuned CPU back end: C++ that is compiled at first use for the CPU at hand."""
