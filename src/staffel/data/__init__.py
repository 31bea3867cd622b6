"""Token files: how text and chats become them, how they are shuffled, and the order in which a run reads them."""
