// The adapter through which the tcpreduce conformance suite calls the transport. It reads one
// request per line from standard input, and writes one reply per line to standard output.
package main

import (
	"bufio"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"strconv"
	"strings"
	"time"
)

var errUnsupported = errors.New("unsupported")

type adapter struct {
	transport *Transport
	timeout   time.Duration
	buffer    []float32
}

func main() {
	var a adapter
	// A request can be 32 MiB or more, far over the default limit of a bufio.Scanner.
	requests := bufio.NewReaderSize(os.Stdin, 1<<16)
	for {
		line, err := requests.ReadString('\n')
		if err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		words := strings.Split(strings.TrimSuffix(line, "\n"), " ")
		switch results, err := a.serve(words[0], words[1:]); {
		case err == errUnsupported:
			fmt.Println("@unsupported")
		case err != nil:
			fmt.Println("@error", err)
		case results == "":
			fmt.Println("@ok")
		default:
			fmt.Println("@ok", results)
		}
	}
}

func (a *adapter) serve(request string, words []string) (results string, err error) {
	switch request {
	case "hello":
		results = "1 Go port"
	case "timeout":
		if a.timeout, err = time.ParseDuration(words[0] + "ms"); err != nil {
			err = errUnsupported
		}
	case "coordinator":
		a.transport, err = Coordinator(words[0], number(words[1]), a.timeout)
	case "worker":
		a.transport, err = Worker(words[0], number(words[1]), number(words[2]), a.timeout)
	case "info":
		results = fmt.Sprint(a.transport.Rank(), a.transport.WorldSize())
	case "send":
		values := parse(words[1])
		err = a.transport.Send(number(words[0]), values)
		// Overwriting the slice exposes a Send that still uses it after returning.
		for i := range values {
			values[i] = -1
		}
	case "recv":
		var values []float32
		values, err = a.transport.Recv(number(words[0]))
		results = spell(values)
	case "allreduce":
		a.buffer = parse(words[0])
		err = a.transport.AllReduceSum(a.buffer)
		results = spell(a.buffer)
	case "aggregate":
		a.buffer = parse(words[0])
		err = Aggregator{a.transport}.Aggregate(a.buffer)
		results = spell(a.buffer)
	case "buffer":
		results = spell(a.buffer)
	case "close":
		if a.transport != nil {
			a.transport.Close()
			a.transport = nil
		}
	case "pair":
		return pair(parse(words[0]), parse(words[1]), a.timeout)
	case "bench":
		return bench(a.transport, number(words[0]), number(words[1]))
	default:
		err = errUnsupported
	}
	return results, err
}

func pair(first, second []float32, timeout time.Duration) (string, error) {
	coordinator, worker, err := LoopbackPair(timeout)
	if err != nil {
		return "", err
	}
	defer coordinator.Close()
	defer worker.Close()
	worked := make(chan error)
	go func() { worked <- worker.AllReduceSum(second) }()
	err = coordinator.AllReduceSum(first)
	if workerErr := <-worked; err == nil {
		err = workerErr
	}
	return spell(first) + " " + spell(second), err
}

func bench(transport *Transport, count, rounds int64) (string, error) {
	values := make([]float32, count)
	err := transport.AllReduceSum(values)
	start := time.Now()
	for round := int64(0); round < rounds && err == nil; round++ {
		err = transport.AllReduceSum(values)
	}
	elapsed := time.Since(start)
	if err != nil {
		return "", err
	}
	for i := range values {
		values[i] = float32(int64(i%251) + transport.Rank())
	}
	err = transport.AllReduceSum(values)
	var sum int64
	for _, value := range values {
		sum += int64(value)
	}
	return fmt.Sprint(elapsed.Nanoseconds(), sum), err
}

func number(word string) int64 {
	value, err := strconv.ParseInt(word, 10, 64)
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func parse(word string) []float32 {
	bits, err := hex.DecodeString(strings.TrimPrefix(word, "-"))
	if err != nil {
		log.Fatal(err)
	}
	values := make([]float32, len(bits)/4)
	for i := range values {
		values[i] = math.Float32frombits(binary.BigEndian.Uint32(bits[4*i:]))
	}
	return values
}

func spell(values []float32) string {
	if len(values) == 0 {
		return "-"
	}
	bits := make([]byte, 4*len(values))
	for i, value := range values {
		binary.BigEndian.PutUint32(bits[4*i:], math.Float32bits(value))
	}
	return hex.EncodeToString(bits)
}
