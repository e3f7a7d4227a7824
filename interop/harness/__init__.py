"""What the interoperability tests share: brokers, client programs and ways to look inside."""
