"""Members made of other frameworks' agents. Each adapter is imported only when it is needed."""
