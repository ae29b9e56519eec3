//! The trait for memory that an engine keeps alive while it is registered.

/// An owned range of host or GPU memory that peers may read and write.
///
/// A registration holds an `Arc` of the value, so the memory cannot be freed, unmapped or
/// remapped under a transfer.
///
/// # Safety
///
/// While the value is shared, the range must stay the same, mapped to the same pages, readable
/// and writable. The type must hand out no Rust reference into it, since a peer can change the
/// bytes at any time.
pub unsafe trait Memory: Send + Sync + 'static {
    /// The address of the first byte.
    fn address(&self) -> usize;

    /// The size in bytes.
    fn size(&self) -> usize;
}
