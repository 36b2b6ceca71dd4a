"""What the drafters that read the target's hidden states share: Medusa, EAGLE-3, MTP, DFlash and recurrent heads."""
