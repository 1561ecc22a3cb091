"""Host memory and disk below the device, and the thread that copies between them."""
