//! A sample transport, for you to replace. It blocks on one peer at a time and has no deadlines,
//! so it passes the `must` rules but not every `should` rule.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::ModelError;

type Result<T> = std::result::Result<T, ModelError>;

const MAX_WORLD_SIZE: usize = 1 << 16;

pub struct TcpTransport {
    rank: usize,
    links: Vec<Link>,
}

impl TcpTransport {
    /// Listens on `address`, and returns once every worker has announced itself.
    pub fn coordinator(address: &str, world_size: usize) -> Result<Self> {
        if world_size == 0 {
            return Err(error("world_size must be > 0"));
        }
        if world_size > MAX_WORLD_SIZE {
            return Err(error(format!("world_size {world_size} is too large")));
        }
        Self::admit(&bind(address)?, world_size)
    }

    /// Connects to a coordinator that is already listening.
    pub fn worker(address: &str, rank: usize) -> Result<Self> {
        if rank == 0 {
            return Err(error(
                "worker rank must be > 0; use coordinator() for rank 0",
            ));
        }
        let announcement = word(rank, "rank")?;
        let connect = || {
            let mut stream = TcpStream::connect(address)?;
            stream.set_nodelay(true)?;
            stream.write_all(&announcement)?;
            Ok(stream)
        };
        let stream = connect().map_err(|cause: io::Error| {
            error(format!(
                "worker rank {rank} failed to connect to {address}: {cause}"
            ))
        })?;
        let links = vec![Link { rank: 0, stream }];
        Ok(Self { rank, links })
    }

    fn admit(listener: &TcpListener, world_size: usize) -> Result<Self> {
        let next_link = || {
            let (stream, _) = listener.accept()?;
            stream.set_nodelay(true)?;
            read_word(&stream).map(|rank| Link { rank, stream })
        };
        let mut links: Vec<Link> = Vec::new();
        while links.len() + 1 < world_size {
            let link = next_link().map_err(|cause| error(format!("the join failed: {cause}")))?;
            if !(1..world_size).contains(&link.rank) {
                return Err(error(format!("invalid worker rank {}", link.rank)));
            }
            match links.binary_search_by_key(&link.rank, |known| known.rank) {
                Ok(_) => return Err(error(format!("two workers announced rank {}", link.rank))),
                Err(place) => links.insert(place, link),
            }
        }
        Ok(Self { rank: 0, links })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// A worker is never told the size, and counts only itself and the coordinator.
    pub fn world_size(&self) -> usize {
        self.links.len() + 1
    }

    pub fn send(&self, peer: usize, values: &[f32]) -> Result<()> {
        let link = self.link(peer)?;
        self.hang_up_after(link.write(&encode(values)?))
    }

    pub fn recv(&self, peer: usize) -> Result<Vec<f32>> {
        self.hang_up_after(self.link(peer)?.read(None))
    }

    /// Replaces `buffer` with the sum of every rank's. A failure leaves it unchanged.
    pub fn allreduce_sum(&self, buffer: &mut [f32]) -> Result<()> {
        let sum = self.hang_up_after(self.round(buffer))?;
        buffer.copy_from_slice(&sum);
        Ok(())
    }

    fn round(&self, own: &[f32]) -> Result<Vec<f32>> {
        if self.rank != 0 {
            self.links[0].write(&encode(own)?)?;
            return self.links[0].read(Some(own.len()));
        }
        let mut sum = own.to_vec();
        for link in &self.links {
            for (total, term) in sum.iter_mut().zip(link.read(Some(own.len()))?) {
                *total += term;
            }
        }
        let frame = encode(&sum)?;
        self.links.iter().try_for_each(|link| link.write(&frame))?;
        Ok(sum)
    }

    fn link(&self, peer: usize) -> Result<&Link> {
        let count = self.links.len();
        self.links.get(peer).ok_or_else(|| {
            error(format!(
                "peer index {peer} out of range (have {count} peers)"
            ))
        })
    }

    /// Hanging up at a failure tells the other ranks, and keeps stale frames out of later rounds.
    fn hang_up_after<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            for link in &self.links {
                // This fails only if the connection has gone already.
                let _ = link.stream.shutdown(Shutdown::Both);
            }
        }
        outcome
    }
}

/// Gives training code the all-reduce alone.
pub struct TcpAllReduceAggregator(TcpTransport);

impl TcpAllReduceAggregator {
    pub fn new(transport: TcpTransport) -> Self {
        Self(transport)
    }

    pub fn allreduce_sum(&self, gradients: &mut [f32]) -> Result<()> {
        self.0.allreduce_sum(gradients)
    }
}

/// Both ends of a world of 2, the coordinator first.
pub fn loopback_pair() -> Result<(TcpTransport, TcpTransport)> {
    let listener = bind("127.0.0.1:0")?;
    let address = listener.local_addr().map_err(error)?;
    let worker = TcpTransport::worker(&address.to_string(), 1)?;
    Ok((TcpTransport::admit(&listener, 2)?, worker))
}

/// The connection to one other rank.
struct Link {
    rank: usize,
    stream: TcpStream,
}

impl Link {
    fn write(&self, frame: &[u8]) -> Result<()> {
        (&self.stream)
            .write_all(frame)
            .map_err(|cause| self.blame(cause))
    }

    fn read(&self, expected: Option<usize>) -> Result<Vec<f32>> {
        let count = read_word(&self.stream).map_err(|cause| self.blame(cause))?;
        if let Some(own) = expected.filter(|&own| own != count) {
            return Err(self.blame(format!(
                "allreduce length mismatch: expected {own}, got {count}"
            )));
        }
        // The body grows as bytes arrive, so a false count allocates nothing.
        let (mut body, size) = (Vec::new(), 4 * count as u64);
        let read = (&self.stream).take(size).read_to_end(&mut body);
        if read.map_err(|cause| self.blame(cause))? as u64 != size {
            return Err(self.blame("the stream ended inside a frame"));
        }
        let value = |it: &[u8]| f32::from_le_bytes([it[0], it[1], it[2], it[3]]);
        Ok(body.chunks_exact(4).map(value).collect())
    }

    fn blame(&self, cause: impl std::fmt::Display) -> ModelError {
        error(format!("rank {}: {cause}", self.rank))
    }
}

fn error(message: impl ToString) -> ModelError {
    ModelError::TransportError(message.to_string())
}

fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address)
        .map_err(|cause| error(format!("coordinator failed to bind {address}: {cause}")))
}

fn word(number: usize, meaning: &str) -> Result<[u8; 4]> {
    u32::try_from(number)
        .map(u32::to_le_bytes)
        .map_err(|_| error(format!("{meaning} {number} does not fit in a u32")))
}

fn read_word(mut stream: &TcpStream) -> io::Result<usize> {
    let mut bytes = [0; 4];
    stream.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes) as usize)
}

fn encode(values: &[f32]) -> Result<Vec<u8>> {
    let mut frame = word(values.len(), "length")?.to_vec();
    frame.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    Ok(frame)
}
