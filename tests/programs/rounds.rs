//! An ordinary program on `tcp_transport.rs`, which lies beside it: rounds ADDRESS RANK SIZE

#[allow(dead_code)]
mod tcp_transport;

use tcp_transport::TcpTransport;

#[derive(Debug)]
pub enum ModelError {
    TransportError(String),
}

impl std::fmt::Display for ModelError {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{self:?}")
    }
}

fn main() -> Result<(), ModelError> {
    let words: Vec<String> = std::env::args().collect();
    let rank: usize = words[2].parse().unwrap();
    let transport = match rank {
        0 => TcpTransport::coordinator(&words[1], words[3].parse().unwrap())?,
        _ => TcpTransport::worker(&words[1], rank)?,
    };
    for length in [3, 1000, 3] {
        let mut values = vec![rank as f32 + 0.5; length];
        transport.allreduce_sum(&mut values)?;
        println!("{}", values[0]);
    }
    Ok(())
}
